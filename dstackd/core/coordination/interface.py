from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Protocol


class Unavailable(Exception):
    """The coordinator does not answer. That costs time, never correctness."""


class Coordinator(Protocol):
    """Nothing kept here is the truth: any of it may expire or vanish. Any call may raise `Unavailable`."""

    def ping(self) -> None: ...

    def acquire(self, keys: Sequence[str], owner: str, ttl: timedelta) -> bool:
        """Take every key or none. On failure, mark the held ones as wanted."""

    def renew(self, keys: Sequence[str], owner: str, ttl: timedelta) -> bool:
        """Extend the keys that `owner` still holds, and say whether that is all of them."""

    def release(self, keys: Sequence[str], owner: str) -> bool:
        """Free the keys that `owner` still holds, and say whether any was wanted meanwhile."""

    def raise_flags(self, names: Sequence[str], ttl: timedelta) -> list[bool]:
        """Raise each flag for `ttl`, unless it is up already, and say of each whether it was down."""

    def lower_flag(self, name: str) -> None: ...

    def book_turn(self, key: str, holder: str, *, every: float, burst: int, within: float) -> float:
        """Book the next turn at a token bucket, and return the seconds until it.

        A turn that is not `within` those seconds is kept for its `holder`, who gets it by asking again
        before a bucket would have let it spill. With no holder, it is not booked.
        """

    def publish(self, channel: str, message: str) -> None:
        """Hand `message` to those who subscribe right now."""

    def subscribe(self, channel: str, deliver: Callable[[str], None]) -> Callable[[], None]:
        """Call `deliver`, which must not block, from some thread. Return what ends the subscription."""
