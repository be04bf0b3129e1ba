"""What an instance is to start if it turns out to be a rented container."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from uuid import UUID

from pydantic import TypeAdapter

from backends.offers import Offer, Place
from backends.protocol import Container
from dstackd.core.encryption import decrypt, encrypt
from fleets.models import Instance


@dataclass(frozen=True)
class DiskMount:
    path: str
    volume_id: UUID
    disk_id: str
    place: Place
    is_read_only: bool = False


@dataclass(frozen=True)
class Rental:
    """It is written before an offer is chosen, so it has the volumes of every place that may be."""

    container: Container
    mounts: Sequence[DiskMount] = ()


_RENTAL = TypeAdapter(Rental)


def seal(rental: Rental) -> str:
    return encrypt(_RENTAL.dump_json(rental).decode())


def container_for(instance: Instance, offer: Offer) -> Container | None:
    """For the order of a pending instance."""
    if not offer.is_container:
        return None
    rental = _RENTAL.validate_json(decrypt(instance.encrypted_rental))
    mounts = [mount for mount in rental.mounts if mount.place == offer.place]
    return replace(
        rental.container,
        volumes={mount.path: mount.disk_id for mount in mounts},
        read_only_paths=[mount.path for mount in mounts if mount.is_read_only],
    )
