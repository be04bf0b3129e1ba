"""The calls that an account has left. Once an hour's or a day's are spent, not even a pod can be ended."""

import re
import time
from collections.abc import Mapping
from datetime import timedelta

KEPT_SHARE = 0.1  # Of a window's calls, for ending pods.
SPREAD_SHARE = 0.5  # It is released evenly over the window. The rest may go at once.
SHORT_WINDOW_SECONDS = 60  # Spending such a window holds nothing up for long.


class Allowance:
    """Each answer tells of the whole account, so processes need share nothing."""

    def __init__(self) -> None:
        self._spare_at = 0.0

    @property
    def wait(self) -> timedelta:
        """Until there are calls to spare."""
        return timedelta(seconds=max(self._spare_at - time.monotonic(), 0))

    def note(self, headers: Mapping[str, str]) -> None:
        """Not every answer has them."""
        policies, states = (_windows(headers.get(name, "")) for name in ("RateLimit-Policy", "RateLimit"))
        if waits := [_seconds_to_wait(policies.get(name, {}) | state) for name, state in states.items()]:
            self._spare_at = time.monotonic() + max(waits)


def _windows(header: str) -> dict[str, dict[str, int]]:
    """From such as `"minute";r=0;t=12, "hour";r=2800;t=1812`."""
    return {
        name: {key: int(number) for key, number in re.findall(r"(\w+)=(\d{1,9})", numbers)}
        for name, numbers in re.findall(r'"(\w+)"([^,]*)', header)
    }


def _seconds_to_wait(window: Mapping[str, int]) -> float:
    match window:
        case {"q": quota, "w": length, "r": left, "t": to_reset} if quota and length > SHORT_WINDOW_SECONDS:
            lasts_for = max(left / quota - KEPT_SHARE, 0) / SPREAD_SHARE * length
            return to_reset - lasts_for
    return 0
