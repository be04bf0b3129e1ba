"""The link: a long-running part of each worker that carries intent to agents and their reports back."""

import logging
import math
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from uuid import UUID, uuid4

from django.db import DatabaseError, InterfaceError, connection, transaction
from django.utils import timezone

from dstackd.core.coordination import coordinator
from dstackd.core.nudges import LEASES, Channel
from fleets.link.dialling import channel_to
from fleets.link.encounters import Encounters
from fleets.link.feeder import Feeder
from fleets.link.heartbeat import keep_leases
from fleets.link.inbox import Inbox
from fleets.link.intent import Intent, load_intent
from fleets.link.leases import Lease, Leases
from fleets.link.observations import store_reports
from fleets.link.peer import BOOT_PAUSE_SECONDS, Peer, next_to_dial
from fleets.link.reports import (
    Changed,
    Fetch,
    Hello,
    Output,
    Pong,
    Report,
    Retired,
    Sample,
    Samples,
    Superseded,
    WorkloadReport,
)
from fleets.link.session import Closed, Session
from fleets.models import Instance
from fleets.usage import store_samples

TICK_SECONDS = 3.0
REREAD_AT_ONCE = 100  # Instances. With more, each has its turn within `REREAD_TICKS`.
REREAD_TICKS = 3

logger = logging.getLogger(__name__)


@dataclass
class _Batch:
    """What one turn has to write and to reread. The pairs start with an instance's id."""

    reports: list[tuple[UUID, WorkloadReport]] = field(default_factory=list)
    samples: list[tuple[UUID, Sample]] = field(default_factory=list)
    hellos: dict[UUID, Hello] = field(default_factory=dict)
    facts: dict[UUID, Changed] = field(default_factory=dict)
    stale_ids: set[UUID] = field(default_factory=set)


class Link:
    """One thread does all the database work, in batches. Sessions do all the waiting for hosts."""

    def __init__(self, local_machine_id: UUID | None) -> None:
        self._leases = Leases(uuid4(), local_machine_id)
        self._peers: dict[UUID, Peer] = {}
        self._encounters = Encounters(self._leases, self._peers)
        self._inbox = Inbox()
        self._feeder = Feeder()
        self._stopping = threading.Event()
        self._next_tick_at = 0.0

    def run(self) -> None:
        """Work until `stop`. A failure only costs the connections: agents repeat what was not stored."""
        unsubscribe = coordinator().subscribe(Channel.LINK, self._wake)
        self._feeder.start()
        threading.Thread(
            target=keep_leases, args=(self._leases, self._stopping), name="heartbeat", daemon=True
        ).start()
        while not self._stopping.is_set():
            try:
                self._take_turn()
            except Exception as error:
                is_outage = isinstance(error, DatabaseError | InterfaceError)
                logger.warning("The link starts over: %s", error, exc_info=not is_outage)
                self._hang_up_all()
                connection.close()
                self._stopping.wait(1)
        unsubscribe()
        self._feeder.stop()
        self._hang_up_all()
        with suppress(DatabaseError, InterfaceError):
            self._leases.give_up()
        connection.close()

    def stop(self) -> None:
        self._stopping.set()
        self._inbox.put([])

    def _wake(self, instance_ids: str) -> None:
        self._inbox.put([UUID(instance_id) for instance_id in instance_ids.split()])

    def _deliver(self, session: Session, report: Report | Closed) -> None:
        if isinstance(report, Fetch):
            self._feeder.put(session, report)
        else:
            self._inbox.put((session, report))

    def _take_turn(self) -> None:
        batch = _Batch()
        for news in self._inbox.collect(until=self._next_tick_at):
            if isinstance(news, list):
                batch.stale_ids.update(news)
            elif (peer := self._peers.get(news[0].instance_id)) and peer.session is news[0]:
                self._take_in(peer, news[1], batch)
        self._encounters.greet(batch.hellos)
        self._encounters.note_facts(batch.facts)
        self._store(batch)
        is_due = LEASES in batch.stale_ids or time.monotonic() >= self._next_tick_at
        intents = self._tick() if is_due else {}
        intents |= load_intent(self._taking_syncs(batch.stale_ids - intents.keys()))
        for instance_id in self._taking_syncs(intents):
            self._peers[instance_id].sync(intents[instance_id])

    def _taking_syncs(self, instance_ids: Iterable[UUID]) -> list[UUID]:
        return [it for it in instance_ids if it in self._peers and self._peers[it].takes_syncs]

    def _longest_unread_ids(self) -> list[UUID]:
        """In case that a wake-up was lost."""
        peers = sorted((it for it in self._peers.values() if it.takes_syncs), key=attrgetter("read_at"))
        return [peer.id for peer in peers[: max(REREAD_AT_ONCE, math.ceil(len(peers) / REREAD_TICKS))]]

    def _take_in(self, peer: Peer, report: Report | Closed, batch: _Batch) -> None:
        match report:
            case WorkloadReport():
                batch.reports.append((peer.id, report))
            case Samples():
                batch.samples += [(peer.id, sample) for sample in report.samples]
            case Hello():
                batch.hellos[peer.id] = report
                batch.stale_ids.add(peer.id)
            case Pong() if peer.hello and peer.takes_syncs:
                batch.facts[peer.id], peer.hello = peer.hello, None
            case Changed() if peer.id in batch.hellos:
                batch.hellos[peer.id] = batch.hellos[peer.id].model_copy(update={"host": report.host})
            case Changed() if peer.takes_syncs:
                batch.facts[peer.id], peer.hello = report, None
            case Retired():
                self._encounters.see_off(peer, is_clean=True)
            case Superseded():
                peer.hang_up()
            case Closed():
                self._lose(peer, report.why)

    def _tick(self) -> dict[UUID, dict[UUID, Intent]]:
        """Reread intent and renew the leases, in one transaction."""
        with transaction.atomic():
            intents = load_intent(self._longest_unread_ids())
            began_at = time.monotonic()
            leases = self._leases.renew()  # Last, since the heartbeat has to wait from here on.
        self._next_tick_at = min(began_at + TICK_SECONDS, self._leases.next_lapse_at)
        self._follow(leases)
        return intents

    def _follow(self, leases: Mapping[UUID, Lease]) -> None:
        """Let go of lost leases, check on the quiet agents, and connect where there is no session."""
        for peer in list(self._peers.values()):
            if peer.id not in leases or leases[peer.id].epoch != peer.epoch:
                self._peers.pop(peer.id).hang_up()
        for instance_id, lease in leases.items():
            peer = self._peers.setdefault(instance_id, Peer(instance_id, lease.epoch))
            peer.is_leaving = lease.is_leaving
            if peer.is_leaving:
                peer.connect_at = 0.0
                peer.retire()
            if why := peer.check_pulse():
                self._lose(peer, why)
        self._connect_next()

    def _connect_next(self) -> None:
        if due_ids := [peer.id for peer in next_to_dial(self._peers.values(), now=time.monotonic())]:
            for instance in self._leases.instances.filter(id__in=due_ids):
                self._connect(self._peers[instance.id], instance)
        soonest = min(
            (peer.connect_at for peer in self._peers.values() if not peer.session), default=math.inf
        )
        self._next_tick_at = min(self._next_tick_at, max(soonest, time.monotonic() + BOOT_PAUSE_SECONDS))

    def _connect(self, peer: Peer, instance: Instance) -> None:
        """After a failure, the applied route and its fallback take turns."""
        may_fall_back = instance.silent_for is not None and not peer.is_on_fallback
        peer.is_on_fallback = may_fall_back and instance.fallback_route is not None
        peer.begin(Session(peer.id, channel_to(instance, by_fallback=peer.is_on_fallback), self._deliver))

    def _lose(self, peer: Peer, why: str) -> None:
        if self._encounters.lose(peer, why):
            self._next_tick_at = min(self._next_tick_at, peer.connect_at)

    def _store(self, batch: _Batch) -> None:
        if batch.reports:
            for instance_id in store_reports(batch.reports, now=timezone.now()):
                self._peers[instance_id].hang_up()
        for instance_id, report in batch.reports:
            if isinstance(report, Output):
                self._peers[instance_id].acknowledge(report.size)
        store_samples(batch.samples, now=timezone.now())

    def _hang_up_all(self) -> None:
        for peer in self._peers.values():
            peer.hang_up()
        self._next_tick_at = 0.0
