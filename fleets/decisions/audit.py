"""Comparing what a cloud lists with what the database holds, both ways."""

from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple
from uuid import UUID

from backends.matching import is_among
from backends.offers import Offer
from backends.protocol import Inventory, Resource, ResourceKind

Regions = Sequence[str] | None  # As configured. None: no limit.

# Each shares the fate of the machine with its token.
ACCESSORIES = (ResourceKind.ADDRESS, ResourceKind.LOGIN)


class OrphanStatus(StrEnum):
    FOUND = "found"
    KEPT = "kept"
    REMOVING = "removing"


class Outcome(StrEnum):
    """Why it is no longer counted as an orphan."""

    REMOVED = "removed"
    GONE = "gone"
    OWNED = "owned"
    UNWATCHED = "unwatched"


class Key(NamedTuple):
    """Names a resource within one provider account. A name of GCP's is unique only in its zone."""

    kind: ResourceKind
    region: str
    zone: str | None
    id: str

    @classmethod
    def of(cls, resource: Resource) -> "Key":
        return cls(resource.kind, resource.region, resource.zone or None, resource.id)


@dataclass(frozen=True)
class Entry:
    """An open launch, or a volume."""

    token: UUID
    account_id: UUID
    region: str
    resource_id: str  # Empty until the provider's answer is stored.
    is_expected: bool = True  # False while it is being made or deleted.


@dataclass(frozen=True)
class Books:
    """The entries of every project, since several may use one provider account."""

    launches: Sequence[Entry] = ()
    volumes: Sequence[Entry] = ()
    balancer_tokens: Collection[UUID] = ()

    def owns(self, resource: Resource) -> bool:
        if resource.kind is ResourceKind.BALANCER:
            return resource.token in self.balancer_tokens
        if resource.kind is ResourceKind.VOLUME:
            return resource.token in self._volume_marks or resource.id in self._volume_marks
        if resource.kind in ACCESSORIES:
            return resource.token in self._machine_of
        # By its id even if it has lost its token. By its token only until the launch knows its machine.
        return resource.id in self._machine_ids or self._machine_of.get(resource.token) == ""

    @cached_property
    def _machine_of(self) -> dict[UUID | None, str]:
        return {launch.token: launch.resource_id for launch in self.launches}

    @cached_property
    def _machine_ids(self) -> set[str]:
        return {launch.resource_id for launch in self.launches}

    @cached_property
    def _volume_marks(self) -> set[UUID | str]:
        return {volume.token for volume in self.volumes} | {volume.resource_id for volume in self.volumes}


@dataclass(frozen=True)
class Sight:
    """One account's inventory, between two readings of the books."""

    account_id: UUID
    regions: Regions  # Its backend may list others too, but nothing is promised of those.
    before: Books
    inventory: Inventory
    after: Books
    regions_of_peers: Sequence[Regions] = ()  # Of each account at the same provider account.

    def saw_whole(self, region: str) -> bool:
        return reaches(self.regions, region) and region not in self.inventory.unseen

    def is_unwatched(self, region: str) -> bool:
        is_configured = any(reaches(regions, region) for regions in (self.regions, *self.regions_of_peers))
        return not is_configured and region not in self.inventory.unseen


@dataclass(frozen=True)
class Verdict:
    orphans: Sequence[Resource] = ()
    owned: Collection[Key] = frozenset()  # Of the orphans known before, as are the next two.
    gone: Collection[Key] = frozenset()
    unwatched: Collection[Key] = frozenset()  # Not listed, and perhaps only because nobody looks there.
    doubted_launches: Sequence[Entry] = ()  # The machine is missing or stopped.
    unlisted_volumes: Sequence[Entry] = ()

    def outcome_of(self, key: Key, *, is_leaving: bool) -> Outcome | None:
        """`is_leaving`: its provider has agreed to remove it. None: it is still an orphan."""
        if key in self.owned:
            return Outcome.OWNED
        if key in self.gone:
            return Outcome.REMOVED if is_leaving else Outcome.GONE
        if key in self.unwatched:
            return Outcome.REMOVED if is_leaving else Outcome.UNWATCHED
        return None


def reaches(regions: Regions, region: str) -> bool:
    return not regions or is_among(region, regions)


def decide_audit(sight: Sight, known: Collection[Key]) -> Verdict:
    """Listing takes a while. What began or ended meanwhile is in one reading only, and is left alone."""
    listed = {Key.of(resource): resource for resource in sight.inventory.resources}
    orphans = {key: it for key, it in listed.items() if not (sight.before.owns(it) or sight.after.owns(it))}
    running = {key.id for key, it in listed.items() if key.kind is ResourceKind.MACHINE and not it.is_stopped}
    disks = {key.id for key in listed if key.kind is ResourceKind.VOLUME}
    return Verdict(
        orphans=tuple(orphans.values()),
        owned={key for key in known if key in listed and key not in orphans},
        gone={key for key in known if key not in listed and sight.saw_whole(key.region)},
        unwatched={key for key in known if key not in listed and sight.is_unwatched(key.region)},
        doubted_launches=_lacking(sight, sight.before.launches, sight.after.launches, running),
        unlisted_volumes=_lacking(sight, sight.before.volumes, sight.after.volumes, disks),
    )


def _lacking(
    sight: Sight, before: Iterable[Entry], after: Iterable[Entry], listed: Set[str]
) -> Sequence[Entry]:
    still = set(after)
    own = (it for it in before if it in still and it.account_id == sight.account_id)
    expected = (it for it in own if it.is_expected and it.resource_id and sight.saw_whole(it.region))
    return tuple(it for it in expected if it.resource_id not in listed)


def decide_missing_volumes(
    sight: Sight, presence: Mapping[UUID, bool | None], was_missing: Set[UUID]
) -> set[UUID]:
    """`presence` has the provider's word on each unlisted volume. Without a word, the last one stands."""
    unseen = {it.token: None for it in sight.after.volumes if not sight.saw_whole(it.region)}
    words = {**unseen, **presence}.items()
    return {token for token, exists in words if (token in was_missing if exists is None else not exists)}


def decide_price(resource: Resource, launched: Offer | None, offers: Iterable[Offer]) -> float | None:
    """In dollars an hour. `offers` come cheapest first. None: unknown."""
    if resource.price is not None or resource.kind is not ResourceKind.MACHINE:
        return resource.price
    if resource.is_stopped:
        return 0.0

    def fits(offer: Offer) -> bool:
        wanted = (resource.region, resource.instance_type, resource.spot)
        return (offer.region, offer.instance_type, offer.spot) == wanted

    if launched and fits(launched):
        return launched.price
    return next((offer.price for offer in offers if fits(offer)), None)


def decide_removal_time(
    kind: ResourceKind, status: OrphanStatus, found_at: datetime, grace: timedelta
) -> datetime | None:
    """None: never."""
    if kind is ResourceKind.VOLUME or status is OrphanStatus.KEPT:
        return None
    return found_at if status is OrphanStatus.REMOVING else found_at + grace
