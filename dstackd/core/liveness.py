"""Whether a thread's database connection still works, found out without a query where that is possible."""

import select
import time
from weakref import WeakKeyDictionary

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.base.base import BaseDatabaseWrapper

TRUSTED_FOR_SECONDS = 60  # A router may drop a connection that is unused for longer, and tell neither end.

_used_at: WeakKeyDictionary[BaseDatabaseWrapper, float] = WeakKeyDictionary()


def refresh_connection() -> None:
    """Call it before each request or task. Django's health check would add a round trip to every one.

    A PostgreSQL that ends a connection says so, or closes the socket. One that has vanished fails a query.
    """
    connection, now = connections[DEFAULT_DB_ALIAS], time.monotonic()
    connection.close_if_unusable_or_obsolete()
    is_recent = now - _used_at.get(connection, now) < TRUSTED_FOR_SECONDS
    _used_at[connection] = now
    if connection.vendor != "postgresql" or connection.connection is None:
        return
    if not (is_recent and _is_open_and_quiet(connection)) and not connection.is_usable():
        connection.close()


def _is_open_and_quiet(connection: BaseDatabaseWrapper) -> bool:
    if connection.connection.closed:
        return False
    poller = select.poll()
    poller.register(connection.connection, select.POLLIN)
    return not poller.poll(0)
