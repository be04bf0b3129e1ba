"""Database connections for the slow queue, whose many threads mostly wait for somebody else.

They share a few connections. A new one for each step would cost PostgreSQL more than the step's queries.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import Empty, LifoQueue

from django.db import DEFAULT_DB_ALIAS, connection, connections
from django.db.backends.base.base import BaseDatabaseWrapper

SHARED_CONNECTIONS = 6
PATIENCE_SECONDS = 5  # Then a thread opens one more, so that tasks that keep theirs for long starve no other.


class _Loan(threading.local):
    is_open = False
    is_extra = False


_loan = _Loan()
_free: LifoQueue[BaseDatabaseWrapper | None] = LifoQueue()
for _ in range(SHARED_CONNECTIONS):
    _free.put(None)  # Made when it is first needed.


@contextmanager
def borrowed_connection() -> Iterator[None]:
    own = connections[DEFAULT_DB_ALIAS]
    _borrow()
    try:
        yield
    finally:
        _give_back()
        connections[DEFAULT_DB_ALIAS] = own


@contextmanager
def without_connection() -> Iterator[None]:
    """For a wait that may be long. The block must not use the database."""
    if connection.in_atomic_block:
        yield
    elif not _loan.is_open:
        connection.close()
        yield
    else:
        _give_back()
        try:
            yield
        finally:
            _borrow()


def _borrow() -> None:
    try:
        shared, _loan.is_extra = _free.get(timeout=PATIENCE_SECONDS), False
    except Empty:
        shared, _loan.is_extra = None, True
    if shared is None:
        shared = connections.create_connection(DEFAULT_DB_ALIAS)
        shared.inc_thread_sharing()
    connections[DEFAULT_DB_ALIAS], _loan.is_open = shared, True


def _give_back() -> None:
    shared, _loan.is_open = connections[DEFAULT_DB_ALIAS], False
    del connections[DEFAULT_DB_ALIAS]
    if _loan.is_extra:
        shared.close()
    else:
        _free.put(shared)
