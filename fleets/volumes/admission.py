"""Refuses a volume that cannot work, as far as that can be told without calling its provider."""

import re
from dataclasses import dataclass

from backends.calls import backend_of
from backends.capabilities import AttachedVolumes, Volumes
from backends.errors import BackendError
from backends.models import Account
from backends.registry import BackendNotAvailable
from dstackd.core.errors import AlreadyExists, Refused
from dstackd.core.models import Project
from dstackd.core.names import RESOURCE_NAME
from dstackd.core.text import quoted
from fleets.specs.volume import ElasticVolumeConfiguration, RegionalVolumeConfiguration, VolumeConfiguration
from fleets.statuses import VolumeStatus

MAX_SIZE_GB = 64 * 1024  # No provider makes a larger disk.
MAX_REGION_LENGTH = 255

# They end up in host names and URLs.
_PLACE = re.compile(r"[A-Za-z0-9-]{1,64}")
_DISK_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,199}")


@dataclass(frozen=True)
class AdmittedVolume:
    account: Account
    configuration: RegionalVolumeConfiguration
    region: str  # As the backend spells it.
    is_for_containers: bool


def admit_volume(
    configuration: VolumeConfiguration, account: Account | None, project: Project
) -> AdmittedVolume:
    if configuration.name is not None:
        RESOURCE_NAME.check("volume", configuration.name)
    if isinstance(configuration, ElasticVolumeConfiguration):
        raise Refused(f"This server has no volumes on '{configuration.backend}'.")
    if account is None:
        raise BackendNotAvailable(
            f"Project '{project}' has no backend '{configuration.backend}'. Configure it first."
        )
    _check_place(configuration)
    backend = _check_with_backend(configuration, account)
    region = backend.volume_region(configuration.region)
    if configuration.volume_id is None:
        _check_new(configuration)
    else:
        _check_registered(configuration, configuration.volume_id, account, region)
    return AdmittedVolume(account, configuration, region, not isinstance(backend, AttachedVolumes))


def _check_place(configuration: RegionalVolumeConfiguration) -> None:
    region, zone = configuration.region, configuration.availability_zone
    if configuration.USER_NAMES_REGIONS:
        if len(region) > MAX_REGION_LENGTH or not region.isprintable():
            raise Refused(f"{region[:80]!r} cannot be a volume's `region`. Give one of its backend's.")
        return
    for field, place in (("region", region), ("availability_zone", zone)):
        if place is not None and not _PLACE.fullmatch(place):
            raise Refused(f"'{place[:80]}' cannot be a volume's `{field}`. Use letters, digits and '-'.")


def _check_with_backend(configuration: RegionalVolumeConfiguration, account: Account) -> Volumes:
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
    return backend


def _check_new(configuration: RegionalVolumeConfiguration) -> None:
    if configuration.size is None:
        raise Refused(
            f"Give the `size` of a new volume, or the `{configuration.ID_FIELD}` of a disk that exists."
        )
    if not 1 <= configuration.size <= MAX_SIZE_GB:
        raise Refused(f"A volume's `size` must be from 1GB to {MAX_SIZE_GB // 1024}TB.")


def _check_registered(
    configuration: RegionalVolumeConfiguration, disk_id: str, account: Account, region: str
) -> None:
    field = configuration.ID_FIELD
    if not _DISK_ID.fullmatch(disk_id):
        raise Refused(
            f"'{disk_id[:250]}' cannot be a `{field}`. Give the disk's id, or its name if it has no id."
        )
    if (configuration.auto_cleanup_duration or 0) > 0:
        raise Refused(f"A disk with a `{field}` is never deleted. Remove `auto_cleanup_duration`.")
    if configuration.tags:
        raise Refused(f"A disk with a `{field}` keeps the tags that it has. Remove `tags`.")
    for other in account.volumes.existing().filter(region=region).exclude(status=VolumeStatus.FAILED):
        if disk_id in (other.disk_id, other.configuration.volume_id):
            raise AlreadyExists(f"The disk '{disk_id}' is volume '{other}' already. Use that.")
