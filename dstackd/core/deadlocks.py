"""For the few transactions that cannot take their locks in one order."""

from collections.abc import Callable
from typing import TypeVar

from django.db import OperationalError

from dstackd.core.loops import ATTEMPTS

Result = TypeVar("Result")

_DEADLOCK_DETECTED = "40P01"  # PostgreSQL's code. SQLite has one writer at a time.


def outlast_deadlocks(transact: Callable[[], Result]) -> Result:
    """Call it again if the database turns it back. It then finds what the other transaction has written."""
    for _ in range(ATTEMPTS - 1):
        try:
            return transact()
        except OperationalError as error:
            if getattr(error.__cause__, "pgcode", None) != _DEADLOCK_DETECTED:
                raise
    return transact()
