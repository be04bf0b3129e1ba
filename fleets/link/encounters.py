"""What a host's greeting, its facts, its farewell and its silence mean for its instance and its peer."""

import logging
from collections.abc import Iterable, Mapping
from uuid import UUID

from django.db import IntegrityError
from django.utils import timezone

from dstackd.core.changes import atomic_changes
from dstackd.core.deadlocks import outlast_deadlocks
from fleets.contact import note_contact, note_route
from fleets.instances import finish_termination, note_silence
from fleets.link.leases import Leases
from fleets.link.peer import Peer
from fleets.link.reports import Changed, Hello
from fleets.statuses import InstanceStatus

logger = logging.getLogger(__name__)


class Encounters:
    """It writes only to instances whose leases are still held."""

    def __init__(self, leases: Leases, peers: Mapping[UUID, Peer]) -> None:
        self._leases, self._peers = leases, peers

    def greet(self, hellos: Mapping[UUID, Hello]) -> None:
        if not (peers := self._still_connected(hellos)):
            return
        # Each connection outranks all before it, also those from before a restore of the database.
        epochs = {it: (peer.epoch, max(peer.epoch, hellos[it].epoch + 1)) for it, peer in peers.items()}
        held_ids = outlast_deadlocks(lambda: self._leases.raise_epochs(epochs))
        for peer in peers.values():
            if peer.id in held_ids:
                peer.greet(hellos[peer.id], epochs[peer.id][1])
            else:
                peer.hang_up()

    def note_facts(self, facts: Mapping[UUID, Changed]) -> None:
        if not (peers := self._still_connected(facts)):
            return
        try:
            usable = outlast_deadlocks(lambda: self._store_facts(peers, facts))
        except IntegrityError:  # Two instances are one machine. Whichever comes second will be told so.
            for peer in peers.values():
                if len(peers) > 1:
                    self.note_facts({peer.id: facts[peer.id]})
                else:
                    peer.hang_up()
            return
        for instance_id, is_usable in usable.items():
            if is_usable:
                peers[instance_id].note_success()
            else:
                peers[instance_id].note_failure(is_set_up=False)
                peers[instance_id].retire()  # A set-up that fails leaves nothing on the host.

    def see_off(self, peer: Peer, *, is_clean: bool) -> None:
        peer.hang_up()
        with atomic_changes() as changes:
            for instance in self._leases.instances.filter(
                id=peer.id, status=InstanceStatus.TERMINATING
            ).locked():
                finish_termination(changes, instance, is_clean=is_clean, now=timezone.now())

    def lose(self, peer: Peer, why: str) -> bool:
        """Say whether its machine is still booting, and so is to be tried again soon."""
        if peer.is_last_try:
            self.see_off(peer, is_clean=False)
            return False
        peer.hang_up()
        is_booting = False
        with atomic_changes() as changes:
            for instance in self._leases.instances.in_service().filter(id=peer.id).locked():
                if is_booting := instance.status == InstanceStatus.PROVISIONING:
                    peer.await_boot()
                else:
                    if instance.status_message != why:
                        logger.warning("Instance %s: %s", instance.id, why)
                    peer.note_failure(is_set_up=instance.status != InstanceStatus.PENDING)
                note_silence(changes, instance, why, now=timezone.now())
        return is_booting

    def _still_connected(self, instance_ids: Iterable[UUID]) -> dict[UUID, Peer]:
        return {it: self._peers[it] for it in instance_ids if self._peers[it].session}

    def _store_facts(self, peers: Mapping[UUID, Peer], facts: Mapping[UUID, Changed]) -> dict[UUID, bool]:
        """Say of each whether it is usable."""
        usable, now = {}, timezone.now()
        with atomic_changes() as changes:
            for instance in self._leases.instances.in_service().filter(id__in=peers).locked():
                peer, host = peers[instance.id], facts[instance.id].host
                usable[peer.id] = note_contact(changes, instance, host, peer.host_keys, now=now)
                if usable[peer.id]:
                    note_route(changes, instance, is_fallback=peer.is_on_fallback)
        return usable
