"""Database connections that the threads of one pool share.

The one that was used last is lent first: PostgreSQL has its plans and its catalogue at hand there. The slow
queue's many threads mostly wait for somebody else, so they share only a few.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, LifoQueue
from typing import NamedTuple

from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from dstackd.core.liveness import refresh_connection

SHARED_CONNECTIONS = 6  # Of the slow queue.
PATIENCE_SECONDS = 5  # Then a thread opens one more, so that tasks that keep theirs for long starve no other.


class ConnectionPool:
    def __init__(self, size: int) -> None:
        self._free: LifoQueue[BaseDatabaseWrapper | None] = LifoQueue()
        for _ in range(size):
            self._free.put(None)  # Made when it is first needed.

    @contextmanager
    def lend(self) -> Iterator[None]:
        """For a thread that has no connection of its own."""
        self._borrow()
        try:
            yield
        finally:
            self._give_back()

    def _borrow(self) -> None:
        try:
            shared, is_extra = self._free.get(timeout=PATIENCE_SECONDS), False
        except Empty:
            shared, is_extra = None, True
        if shared is None:
            shared = connections.create_connection(DEFAULT_DB_ALIAS)
            shared.inc_thread_sharing()
        connections[DEFAULT_DB_ALIAS], _thread.loan = shared, _Loan(self, shared, is_extra)
        refresh_connection()

    def _give_back(self) -> None:
        loan, _thread.loan = _thread.loan, None
        assert loan is not None
        del connections[DEFAULT_DB_ALIAS]
        if loan.is_extra:
            loan.connection.close()
        else:
            self._free.put(loan.connection)


class _Loan(NamedTuple):
    pool: ConnectionPool
    connection: BaseDatabaseWrapper
    is_extra: bool


class _Thread(threading.local):
    loan: _Loan | None = None


_thread = _Thread()


@contextmanager
def without_connection() -> Iterator[None]:
    """For a wait that may be long. The block must not use the database."""
    if connection.in_atomic_block:
        yield
    elif (loan := _thread.loan) is None:
        connection.close()
        yield
    else:
        loan.pool._give_back()
        try:
            yield
        finally:
            loan.pool._borrow()
