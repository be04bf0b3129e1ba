"""The link: a long-running part of each worker that carries intent to agents and their reports back."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from uuid import UUID, uuid4

from django.db import DatabaseError, InterfaceError, connection
from django.utils import timezone

from dstackd.core.changes import atomic_changes
from dstackd.core.coordination import coordinator
from dstackd.core.nudges import LINK_CHANNEL
from fleets.instances import note_contact, note_silence
from fleets.link.intent import as_assignments, load_intent
from fleets.link.leases import Leases
from fleets.link.local_channel import LocalChannel
from fleets.link.observations import store_reports
from fleets.link.reports import Hello, Output, Report, Superseded, WorkloadReport
from fleets.link.session import Closed, Session

TICK_SECONDS = 2.0
PING_AFTER_SECONDS = 5.0
HANG_UP_AFTER_SECONDS = 20.0
MAX_BATCH = 500

logger = logging.getLogger(__name__)

News = tuple[Session, Report | Closed] | list[UUID]  # The list names instances whose intent has changed.


@dataclass
class Peer:
    """An instance whose lease this link holds."""

    epoch: int
    session: Session | None = None
    has_greeted: bool = False
    sent: dict[UUID, str] | None = None  # What the last sync desired of each allocation.

    def hang_up(self) -> None:
        if self.session is not None:
            self.session.close()
        self.session, self.has_greeted, self.sent = None, False, None


class Link:
    """One thread does all the database work, in batches. Sessions do all the waiting for hosts."""

    def __init__(self, local_machine_id: UUID | None) -> None:
        self._leases = Leases(uuid4(), local_machine_id)
        self._peers: dict[UUID, Peer] = {}
        self._inbox: SimpleQueue[News] = SimpleQueue()
        self._generations = count(1)
        self._stopping = threading.Event()
        self._next_tick_at = 0.0

    def run(self) -> None:
        """Work until `stop`. A failure only costs the connections: agents repeat what was not stored."""
        unsubscribe = coordinator().subscribe(LINK_CHANNEL, self._wake)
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
        self._hang_up_all()
        with suppress(DatabaseError, InterfaceError):
            self._leases.give_up()
        connection.close()

    def stop(self) -> None:
        self._stopping.set()
        self._inbox.put([])

    def _wake(self, instance_ids: str) -> None:
        self._inbox.put([UUID(instance_id) for instance_id in instance_ids.split()])

    def _take_turn(self) -> None:
        changed: set[UUID] = set()
        reports: list[tuple[UUID, WorkloadReport]] = []
        for news in self._collect_news():
            if isinstance(news, list):
                changed.update(news)
                continue
            session, report = news
            peer = self._peers.get(session.instance_id)
            if peer is None or peer.session is not session:
                continue
            if isinstance(report, WorkloadReport):
                reports.append((session.instance_id, report))
            elif isinstance(report, Hello):
                self._greet(session.instance_id, peer, report)
                changed.add(session.instance_id)
            elif isinstance(report, Superseded):
                peer.hang_up()
            elif isinstance(report, Closed):
                self._lose(session.instance_id, peer, report.why)
        if reports:
            self._store(reports)
        if time.monotonic() >= self._next_tick_at:
            self._tick()
            changed.update(self._peers)
        self._sync(changed)

    def _collect_news(self) -> list[News]:
        batch: list[News] = []
        with suppress(Empty):
            batch.append(self._inbox.get(timeout=max(0.0, self._next_tick_at - time.monotonic())))
            while len(batch) < MAX_BATCH:
                batch.append(self._inbox.get_nowait())
        return batch

    def _tick(self) -> None:
        """Follow the leases, connect where there is no session, and check on the quiet ones."""
        self._next_tick_at = time.monotonic() + TICK_SECONDS
        epochs = self._leases.renew()
        for instance_id in [known for known, peer in self._peers.items() if epochs.get(known) != peer.epoch]:
            self._peers.pop(instance_id).hang_up()
        for instance_id, epoch in epochs.items():
            peer = self._peers.setdefault(instance_id, Peer(epoch))
            if peer.session is None:
                peer.session = Session(instance_id, partial(LocalChannel, instance_id), self._deliver)
            elif (quiet := time.monotonic() - peer.session.heard_at) > HANG_UP_AFTER_SECONDS:
                self._lose(instance_id, peer, "The agent stopped answering.")
            elif quiet > PING_AFTER_SECONDS:
                peer.session.send({"type": "ping"})

    def _deliver(self, session: Session, report: Report | Closed) -> None:
        self._inbox.put((session, report))

    def _greet(self, instance_id: UUID, peer: Peer, hello: Hello) -> None:
        # A host can be ahead of a lease that is still ours only if the database was restored from a backup.
        epoch = peer.epoch if hello.epoch < peer.epoch else hello.epoch + 1
        if not self._leases.raise_epoch(instance_id, epoch):
            peer.hang_up()
            return
        peer.epoch, peer.has_greeted = epoch, True
        with atomic_changes() as changes:
            for instance in self._leases.instances.filter(id=instance_id).locked():
                note_contact(changes, instance, hello.host.hardware)

    def _lose(self, instance_id: UUID, peer: Peer, why: str) -> None:
        logger.warning("Lost instance %s: %s", instance_id, why)
        peer.hang_up()
        with atomic_changes() as changes:
            for instance in self._leases.instances.filter(id=instance_id).locked():
                note_silence(changes, instance, why, now=timezone.now())

    def _store(self, reports: list[tuple[UUID, WorkloadReport]]) -> None:
        for instance_id in store_reports(reports, now=timezone.now()):
            self._peers[instance_id].hang_up()
        sizes: Counter[UUID] = Counter()
        for instance_id, report in reports:
            if isinstance(report, Output):
                sizes[instance_id] += report.size
        for instance_id, size in sizes.items():
            if session := self._peers[instance_id].session:
                session.send({"type": "ack", "size": size})

    def _sync(self, instance_ids: Collection[UUID]) -> None:
        greeted = [known for known in instance_ids if known in self._peers and self._peers[known].has_greeted]
        for instance_id, intents in load_intent(greeted).items():
            peer = self._peers[instance_id]
            desired: dict[UUID, str] = {allocation: intent.desired for allocation, intent in intents.items()}
            if peer.session is not None and desired != peer.sent:
                peer.sent = desired
                generation, assignments = next(self._generations), as_assignments(intents)
                peer.session.send(
                    {
                        "type": "sync",
                        "epoch": peer.epoch,
                        "generation": generation,
                        "allocations": assignments,
                    }
                )

    def _hang_up_all(self) -> None:
        for peer in self._peers.values():
            peer.hang_up()
        self._next_tick_at = 0.0
