import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta


@dataclass
class _Hold:
    owner: str
    expires_at: float
    wanted: bool = False


class InProcessCoordinator:
    """The `Coordinator` of an embedded server."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._holds: dict[str, _Hold] = {}
        self._flags_expire_at: dict[str, float] = {}
        self._full_at: dict[str, float] = {}
        self._turns: dict[tuple[str, str], tuple[float, float]] = {}  # When each comes, and lapses.
        self._subscribers: defaultdict[str, list[Callable[[str], None]]] = defaultdict(list)

    def ping(self) -> None:
        pass

    def acquire(self, keys: Sequence[str], owner: str, ttl: timedelta) -> bool:
        with self._guard:
            held = self._live_holds(keys)
            for hold in held.values():
                hold.wanted = True
            if not held:
                self._holds |= {key: _Hold(owner, _after(ttl)) for key in keys}
            return not held

    def renew(self, keys: Sequence[str], owner: str, ttl: timedelta) -> bool:
        with self._guard:
            owned = [hold for hold in self._live_holds(keys).values() if hold.owner == owner]
            for hold in owned:
                hold.expires_at = _after(ttl)
            return len(owned) == len(keys)

    def release(self, keys: Sequence[str], owner: str) -> bool:
        with self._guard:
            owned = [key for key, hold in self._live_holds(keys).items() if hold.owner == owner]
            released = [self._holds.pop(key) for key in owned]
            return any(hold.wanted for hold in released)

    def raise_flags(self, names: Sequence[str], ttl: timedelta) -> list[bool]:
        with self._guard:
            return [self._raise_flag(name, ttl) for name in names]

    def lower_flag(self, name: str) -> None:
        with self._guard:
            self._flags_expire_at.pop(name, None)

    def book_turn(self, key: str, holder: str, *, every: float, burst: int, within: float) -> float:
        with self._guard:
            now = time.monotonic()
            self._turns = {whose: kept for whose, kept in self._turns.items() if kept[1] > now}
            turn, _ = self._turns.pop((key, holder), (None, None))
            if turn is None:
                full_at = max(self._full_at.get(key, now), now) + every
                turn = full_at - burst * every
                if holder or turn - now <= within:
                    self._full_at[key] = full_at
            if holder and turn - now > within:
                self._turns[key, holder] = (turn, turn + burst * every)
            return max(turn - now, 0)

    def publish(self, channel: str, message: str) -> None:
        for deliver in list(self._subscribers[channel]):
            deliver(message)

    def subscribe(self, channel: str, deliver: Callable[[str], None]) -> Callable[[], None]:
        self._subscribers[channel].append(deliver)
        return lambda: self._subscribers[channel].remove(deliver)

    def _live_holds(self, keys: Sequence[str]) -> dict[str, _Hold]:
        now = time.monotonic()
        return {key: hold for key in keys if (hold := self._holds.get(key)) and hold.expires_at > now}

    def _raise_flag(self, name: str, ttl: timedelta) -> bool:
        was_down = self._flags_expire_at.get(name, 0) <= time.monotonic()
        if was_down:
            self._flags_expire_at[name] = _after(ttl)
        return was_down


def _after(ttl: timedelta) -> float:
    return time.monotonic() + ttl.total_seconds()
