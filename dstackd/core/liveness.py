"""Whether a thread's database connection still works, found out without a query where that is possible."""

import select
import time
from weakref import WeakKeyDictionary

from django.db import DEFAULT_DB_ALIAS, close_old_connections, connections
from django.db.backends.base.base import BaseDatabaseWrapper

TRUSTED_FOR_SECONDS = 60  # A router may drop a connection that is unused for longer, and tell neither end.

_used_at: WeakKeyDictionary[BaseDatabaseWrapper, float] = WeakKeyDictionary()


def refresh_connection() -> None:
    """For background work, in place of `close_old_connections`, whose ping would double a sweep's queries.

    A PostgreSQL that ends a connection says so, or closes the socket. One that has vanished fails a query.
    """
    close_old_connections()
    connection, now = connections[DEFAULT_DB_ALIAS], time.monotonic()
    is_recent = now - _used_at.get(connection, now) < TRUSTED_FOR_SECONDS
    _used_at[connection] = now
    if is_recent and _is_open_and_quiet(connection):
        connection.health_check_done = True  # type: ignore[attr-defined]  # The stubs lack it.


def _is_open_and_quiet(connection: BaseDatabaseWrapper) -> bool:
    if connection.vendor != "postgresql" or connection.connection is None or connection.connection.closed:
        return False
    poller = select.poll()
    poller.register(connection.connection, select.POLLIN)
    return not poller.poll(0)
