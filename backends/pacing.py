"""Keeps the calls of all workers together within a provider's rate limits."""

import time
from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from backends.errors import OutOfTurn
from dstackd.core.coordination import Unavailable, coordinator

LONGEST_WAIT_SECONDS = 1.0  # For a turn that is further off, the thread is given back.


@dataclass(frozen=True)
class RateLimit:
    """A token bucket."""

    burst: int
    per_second: float

    def wait_for_turn(self, key: str, *, holder: UUID | None = None) -> None:
        """Call before each request. `key` names what the provider counts by, such as account and action.

        Raises `OutOfTurn` rather than wait long. A `holder` who returns when that says keeps its place.
        """
        try:
            wait = coordinator().book_turn(
                key,
                holder.hex if holder else "",
                every=1 / self.per_second,
                burst=self.burst,
                within=LONGEST_WAIT_SECONDS,
            )
        except Unavailable:  # The provider's own throttling is the backstop.
            return
        if wait > LONGEST_WAIT_SECONDS:
            raise OutOfTurn(
                "The call waits for its turn under the provider's rate limit.",
                retry_after=timedelta(seconds=wait - LONGEST_WAIT_SECONDS * 0.9),
            )
        time.sleep(wait)
