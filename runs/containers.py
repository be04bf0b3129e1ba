"""A job as a container: its image, and what an engine or a provider is to give it."""

import math
from collections.abc import Mapping, Sequence

from django.conf import settings

from backends import protocol
from backends.matching import MIB_PER_GB
from fleets.agent.protocol import Container, Mount, RegistryLogin
from fleets.cloud.rentals import DiskMount, Rental
from fleets.decisions.volumes import VolumeFacts
from fleets.specs.mounts import InstanceMount, VolumeMount
from runs.decisions.mounts import Volumes, place_of
from runs.decisions.seats import Seat
from runs.interpolation import fill_in_login
from runs.job_specs import JobSpec


def build_container(
    spec: JobSpec, seat: Seat, secrets: Mapping[str, str], volumes: Sequence[VolumeFacts]
) -> Container:
    shm_gb = spec.requirements.resources.shm_size
    mounts: list[Mount] = [
        {"source": mount.instance_path, "target": mount.path}
        for mount in spec.volumes
        if isinstance(mount, InstanceMount)
    ]
    paths = [mount.path for mount in spec.volumes if isinstance(mount, VolumeMount)]
    return {
        "image": spec.image_name,
        "login": registry_login(spec, secrets),
        "user": str(spec.user) if spec.user else None,
        "privileged": spec.privileged,
        "memory_bytes": None
        if seat.is_whole_host
        else seat.host.layout.share(seat.blocks).memory_mib * 2**20,
        "shm_bytes": int(shm_gb * MIB_PER_GB * 2**20) if shm_gb else None,
        "mounts": mounts,
        "volumes": [{"source": str(it.id), "target": path} for it, path in zip(volumes, paths, strict=True)],
        "network": "host" if _gets_host_network(spec, seat) else "bridge",
        "ports": sorted({app.port for app in spec.app_specs}),
    }


def build_rental(spec: JobSpec, secrets: Mapping[str, str], volumes: Volumes) -> Rental:
    """Of the volumes that the job names, it gets those that are among `volumes`."""
    login, wanted = registry_login(spec, secrets), spec.requirements.resources
    container = protocol.Container(
        spec.image_name,
        protocol.RegistryLogin(**login) if login else None,
        is_privileged=spec.privileged,
        shm_mib=_in_mib(wanted.shm_size),
        host_paths={it.path: it.instance_path for it in spec.volumes if isinstance(it, InstanceMount)},
        limits=protocol.Limits(
            wanted.cpu.count.max,
            _in_mib(wanted.memory.max),
            _in_mib(wanted.disk.size.max if wanted.disk else None),
        ),
    )
    mounts = [
        DiskMount(mount.path, volume.id, volume.disk_id, place_of(volume), volume.is_read_only)
        for mount in spec.volumes
        if isinstance(mount, VolumeMount)
        for volume in filter(None, map(volumes.get, mount.names))
    ]
    return Rental(container, mounts)


def registry_login(spec: JobSpec, secrets: Mapping[str, str]) -> RegistryLogin | None:
    if (auth := spec.registry_auth) is None:
        return None
    username, password = (fill_in_login(text, secrets, spec.env) for text in (auth.username, auth.password))
    return {"username": username, "password": password}


def _in_mib(size_gb: float | None) -> int | None:
    return math.ceil(size_gb * MIB_PER_GB) if size_gb else None


def _gets_host_network(spec: JobSpec, seat: Seat) -> bool:
    if settings.NETWORK_MODE == "host-when-possible":
        return seat.is_whole_host
    return bool(settings.NETWORK_MODE == "host-for-multinode" and spec.jobs_per_replica > 1)
