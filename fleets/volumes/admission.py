"""Refuses a volume that cannot work, as far as that can be told without calling its provider."""

import re

from backends.calls import backend_of
from backends.capabilities import Volumes
from backends.errors import BackendError
from backends.models import Account
from backends.registry import BackendNotAvailable
from dstackd.core.errors import AlreadyExists, Refused
from dstackd.core.models import Project
from dstackd.core.names import RESOURCE_NAME
from dstackd.core.text import quoted
from fleets.specs.volume import DiskVolumeConfiguration, VolumeConfiguration
from fleets.statuses import VolumeStatus

MAX_SIZE_GB = 64 * 1024  # No provider makes a larger disk.

# They end up in host names and URLs.
_PLACE = re.compile(r"[A-Za-z0-9-]{1,64}")
_DISK_ID = re.compile(r"[A-Za-z0-9_-]{1,200}")


def admit_volume(
    configuration: VolumeConfiguration, account: Account | None, project: Project
) -> tuple[Account, DiskVolumeConfiguration]:
    if configuration.name is not None:
        RESOURCE_NAME.check("volume", configuration.name)
    if not isinstance(configuration, DiskVolumeConfiguration):
        raise Refused(f"This server has no volumes on '{configuration.backend}'. Use 'aws' or 'gcp'.")
    if account is None:
        raise BackendNotAvailable(
            f"Project '{project}' has no backend '{configuration.backend}'. Configure it first."
        )
    for field, place in (
        ("region", configuration.region),
        ("availability_zone", configuration.availability_zone),
    ):
        if place is not None and not _PLACE.fullmatch(place):
            raise Refused(f"'{place[:80]}' cannot be a volume's `{field}`. Use letters, digits and '-'.")
    _check_with_backend(configuration, account)
    if configuration.volume_id is None:
        _check_new(configuration)
    else:
        _check_registered(configuration, configuration.volume_id, account)
    return account, configuration


def _check_with_backend(configuration: DiskVolumeConfiguration, account: Account) -> None:
    try:
        backend = backend_of(account)
        backend.check_tags(configuration.tags or {})
    except BackendError as error:
        raise Refused(str(error)) from None
    if not isinstance(backend, Volumes):
        raise Refused(f"The backend '{account}' has no volumes.")
    regions = backend.config.regions
    if regions is not None and configuration.region.lower() not in map(str.lower, regions):
        raise Refused(
            f"The backend '{account}' has no region '{configuration.region}'. It has {quoted(regions)}."
        )


def _check_new(configuration: DiskVolumeConfiguration) -> None:
    if configuration.size is None:
        raise Refused("Give the `size` of a new volume, or the `volume_id` of a disk that exists.")
    if not 1 <= configuration.size <= MAX_SIZE_GB:
        raise Refused(f"A volume's `size` must be from 1GB to {MAX_SIZE_GB // 1024}TB.")


def _check_registered(configuration: DiskVolumeConfiguration, disk_id: str, account: Account) -> None:
    if not _DISK_ID.fullmatch(disk_id):
        raise Refused(
            f"'{disk_id[:250]}' cannot be a `volume_id`. Give the disk's id on AWS, its name on GCP."
        )
    if (configuration.auto_cleanup_duration or 0) > 0:
        raise Refused("A disk with a `volume_id` is never deleted. Remove `auto_cleanup_duration`.")
    if configuration.tags:
        raise Refused("A disk with a `volume_id` keeps the tags that it has. Remove `tags`.")
    others = account.volumes.existing().filter(region=configuration.region.lower())
    for other in others.exclude(status=VolumeStatus.FAILED):
        if disk_id in (other.disk_id, other.configuration.volume_id):
            raise AlreadyExists(f"The disk '{disk_id}' is volume '{other}' already. Use that.")
