import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from uuid import UUID

from django.conf import settings

from fleets.agent.protocol import MAX_CHUNK_BYTES
from fleets.link.intent import Intent, as_assignments, blob_hashes
from fleets.link.reports import Hello
from fleets.link.session import Session

SET_UP_SECONDS = 45.0  # From connecting to the agent's first word, which waits for the GPUs' tools.
LONGEST_PAUSE_SECONDS = 30.0
BOOT_PAUSE_SECONDS = 0.5
MAX_HANDSHAKES = 64  # With many more at once, none ends in time, and the link is too busy to keep its leases.
HANDSHAKE_SECONDS = 3.0  # One that takes longer is waiting for its host, and costs the server nothing.


@dataclass
class Peer:
    """What a link knows of an instance whose lease it holds. Times are on the monotonic clock."""

    id: UUID
    epoch: int
    session: Session | None = None
    is_leaving: bool = False
    is_last_try: bool = False  # The session began while it was leaving.
    is_on_fallback: bool = False  # The session takes the route that worked last, not the one applied.
    has_greeted: bool = False
    hello: Hello | None = None  # Until the agent has shown that it can obey a sync.
    is_retiring: bool = False
    connect_at: float = 0.0
    read_at: float = 0.0  # When its intent was last loaded.
    _dialled_at: float = 0.0
    _pinged_at: float = 0.0
    _unacknowledged_bytes: int = 0
    _failing_since: float | None = None
    _sent: dict[UUID, str] | None = None  # What the last sync desired of each allocation.
    _generations: Iterator[int] = field(default_factory=count)

    @property
    def takes_syncs(self) -> bool:
        return self.has_greeted and not self.is_retiring

    def is_in_handshake(self, now: float) -> bool:
        is_taken_in = self.has_greeted and self.hello is None
        is_recent = now < self._dialled_at + HANDSHAKE_SECONDS
        return self.session is not None and is_recent and not is_taken_in

    def begin(self, session: Session) -> None:
        self.session, self.is_last_try, self._dialled_at = session, self.is_leaving, time.monotonic()

    @property
    def host_keys(self) -> dict[str, str]:
        assert self.session is not None
        return self.session.channel.host_keys

    def greet(self, hello: Hello, epoch: int) -> None:
        self.epoch, self.has_greeted = epoch, True
        if self.is_leaving:
            self.retire()
        else:  # Taken in only after a sync: an agent that greets and dies is as good as silent.
            self.hello = hello

    def note_success(self) -> None:
        self._failing_since = None

    def note_failure(self, *, is_set_up: bool) -> None:
        """While jobs can still be saved, try again soon. Otherwise back off: sshd's guards ban the eager."""
        now = time.monotonic()
        self._failing_since = self._failing_since or now
        self.connect_at = now + min(
            (now - self._failing_since) / (30 if is_set_up else 2), LONGEST_PAUSE_SECONDS
        )

    def await_boot(self) -> None:
        """Somebody pays, and waits, for every second after the machine is up."""
        self.connect_at = time.monotonic() + BOOT_PAUSE_SECONDS

    def hang_up(self) -> None:
        if self.session is not None:
            self.session.close()
        self.session, self.hello, self._sent = None, None, None
        self.has_greeted = self.is_retiring = False
        self._unacknowledged_bytes = 0

    def check_pulse(self) -> str | None:
        """Ping a quiet agent. Return why it is to be given up, if it is."""
        if self.session is None:
            return None
        timeout = settings.HOST_TIMEOUT.total_seconds()
        patience = max(timeout / 6, 5) if self.has_greeted else min(SET_UP_SECONDS, max(timeout / 2, 10))
        now, heard_at = time.monotonic(), self.session.heard_at
        if self.has_greeted and self._pinged_at < heard_at:
            if now - heard_at > patience / 4:
                self._pinged_at = now
                self.session.send({"type": "ping"})
            return None
        # From the ping, so that a link that is late does not blame the host.
        deadline = self._pinged_at + patience * 3 / 4 if self.has_greeted else heard_at + patience
        why = f"The host did not answer for {patience:.0f} s."
        return self.session.explain(why) if now > deadline else None

    def sync(self, intents: Mapping[UUID, Intent]) -> None:
        self.read_at = time.monotonic()
        desired: dict[UUID, str] = {
            allocation_id: intent.desired for allocation_id, intent in intents.items()
        }
        if self.session is not None and desired != self._sent:
            self._sent = desired
            assignments = as_assignments(intents)
            self.session.blob_hashes = frozenset(blob_hashes(assignments.values()))
            self.session.send(
                {
                    "type": "sync",
                    "epoch": self.epoch,
                    "generation": next(self._generations),
                    "sample_seconds": settings.METRICS_INTERVAL.total_seconds(),
                    "allocations": assignments,
                }
            )
            if self.hello is not None:
                self.session.send({"type": "ping"})

    def acknowledge(self, size: int) -> None:
        """For output that is stored. The agent needs that only for its window, so a trickle is summed up."""
        if self.session is not None:
            self._unacknowledged_bytes += size
            if self._unacknowledged_bytes >= MAX_CHUNK_BYTES:
                self.session.send({"type": "ack", "size": self._unacknowledged_bytes})
                self._unacknowledged_bytes = 0

    def retire(self) -> None:
        if self.session is not None and self.takes_syncs:
            self.is_retiring = True
            self.session.send({"type": "retire", "epoch": self.epoch, "generation": next(self._generations)})


def next_to_dial(peers: Collection[Peer], *, now: float) -> list[Peer]:
    """Those that have never failed go first."""
    room = max(MAX_HANDSHAKES - sum(peer.is_in_handshake(now) for peer in peers), 0)
    due = (peer for peer in peers if not peer.session and peer.connect_at <= now)
    return sorted(due, key=lambda peer: peer.connect_at)[:room]
