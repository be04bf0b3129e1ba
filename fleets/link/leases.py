"""Which link speaks to which instance. A lease's epoch lets the agent refuse every earlier holder."""

import math
import time
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, NamedTuple
from uuid import UUID

from django.db import transaction
from django.db.models import F, QuerySet
from django.db.models.functions import Now

from dstackd.core.bulk import update_rows
from dstackd.core.nudges import LEASES, Channel, send_nudges
from dstackd.core.prepared import prepared
from fleets.models import Instance, Link
from fleets.models.machines import LEASE_TTL, InstanceQuerySet
from fleets.statuses import InstanceStatus

FORGOTTEN_AFTER = timedelta(hours=1)
MAX_HANDED_OVER = 10  # At one renewal: each costs its host a reconnection.
_COLUMNS = ("id", "link_id", "link_epoch", "status", "local_machine_id")


class Lease(NamedTuple):
    epoch: int
    is_leaving: bool


class Leases:
    def __init__(self, link_id: UUID, local_machine_id: UUID | None) -> None:
        self.renewed_at = -math.inf  # On the monotonic clock, as is the next.
        self.next_lapse_at = math.inf  # When a link's leases are there to be taken, unless it renews them.
        self._link_id = link_id
        self._local_machine_id = local_machine_id

    @property
    def instances(self) -> InstanceQuerySet:
        return Instance.objects.addressable().filter(link_id=self._link_id)

    def show_life(self) -> bool:
        """Say whether the link is known."""
        return bool(Link.objects.filter(id=self._link_id).update(seen_at=Now()))

    @transaction.atomic(savepoint=False)
    def renew(self) -> dict[UUID, Lease]:
        """Show that this link lives, move towards its share of the instances, and return its leases."""
        if not self.show_life():
            Link.objects.filter(seen_at__lt=Now() - FORGOTTEN_AFTER).delete()
            Link.objects.create(id=self._link_id, seen_at=Now())
        self.renewed_at = time.monotonic()
        alive = dict(_living_links())
        longest_silence = max(alive.values()) - min(alive.values()) if alive else timedelta()
        self.next_lapse_at = self.renewed_at + (LEASE_TTL - longest_silence).total_seconds()
        rows = [row for row in _addressable_rows() if row.local_machine_id in (None, self._local_machine_id)]

        remote = [row for row in rows if row.local_machine_id is None]
        held = [row.id for row in remote if row.link_id == self._link_id]
        room = math.ceil(len(remote) / len({*alive, self._link_id})) - len(held)
        wanted = [row.id for row in rows if row.local_machine_id is not None and row.link_id not in alive]
        wanted += [row.id for row in remote if row.link_id not in alive][: max(room, 0)]
        if wanted:
            _reassign(Instance.objects.filter(id__in=wanted).unlinked(), self._link_id)
        if room < 0:
            _reassign(self.instances.filter(id__in=held[: min(-room, MAX_HANDED_OVER)]), None)
            transaction.on_commit(_wake_other_links)
        if wanted or room < 0:
            rows = list(self.instances.values_list(*_COLUMNS, named=True))
        return {
            row.id: Lease(row.link_epoch, row.status == InstanceStatus.TERMINATING)
            for row in rows
            if row.link_id == self._link_id
        }

    @transaction.atomic
    def raise_epochs(self, steps: Mapping[UUID, tuple[int, int]]) -> set[UUID]:
        """Take each from its old epoch to its new one. Return the instances whose leases are still held."""
        locked = self.instances.filter(id__in=steps).locked().only("link_epoch")
        held = [row for row in locked if row.link_epoch == steps[row.id][0]]
        for row in held:
            row.link_epoch = steps[row.id][1]
        update_rows({row: {"link_epoch"} for row in held})
        return {row.id for row in held}

    def give_up(self) -> None:
        Link.objects.filter(id=self._link_id).delete()
        _wake_other_links()


def revoke_lease(instance: Instance) -> None:
    """Have a link connect afresh. `instance` must be locked."""
    Instance.objects.filter(id=instance.id).update(link_id=None, link_epoch=F("link_epoch") + 1)


def forget_all_links() -> None:
    """For a server that knows itself to be alone, and so need not wait for its predecessor's leases."""
    Link.objects.all().delete()


@prepared
def _living_links() -> QuerySet[Link, tuple[UUID, datetime]]:
    return Link.objects.alive().values_list("id", "seen_at")


@prepared
def _addressable_rows() -> QuerySet[Instance, Any]:
    return Instance.objects.addressable().values_list(*_COLUMNS, named=True)


def _reassign(instances: InstanceQuerySet, link_id: UUID | None) -> None:
    # A row that is locked is passed over: the next renewal is soon, and this one must not be late.
    ids = list(instances.select_for_update(no_key=True, skip_locked=True).values_list("id", flat=True))
    Instance.objects.filter(id__in=ids).update(link_id=link_id, link_epoch=F("link_epoch") + 1)


def _wake_other_links() -> None:
    send_nudges([], {Channel.LINK: [LEASES]})
