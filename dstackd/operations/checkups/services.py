"""The doctor's checks of PostgreSQL and Redis."""

import time
from collections.abc import Iterator
from typing import Any

from django.conf import settings
from django.db import connection

from dstackd.core.connections import SHARED_CONNECTIONS
from dstackd.monitoring.health import Check

MAX_SKEW_SECONDS = 2
_OTHER_CONNECTIONS = 4  # Of a worker: its link, prober, feeder and pulse.


def check_connections() -> Iterator[Check]:
    limit, used = _ask(
        "SELECT current_setting('max_connections')::int"
        " - current_setting('superuser_reserved_connections')::int, sum(numbackends) FROM pg_stat_database"
    )
    needed = max(settings.WEB_THREADS, settings.WORKER_THREADS + SHARED_CONNECTIONS) + _OTHER_CONNECTIONS
    left = max(limit - used, 0)
    way_out = f" One more process may need {needed}. Raise PostgreSQL's max_connections." * (left < needed)
    yield Check("connections", left >= needed, f"{left} of {limit} are left.{way_out}")


def check_clock() -> Iterator[Check]:
    before = time.time()
    theirs = float(_ask("SELECT extract(epoch FROM clock_timestamp())")[0])
    behind, ahead = theirs - time.time(), before - theirs  # At least, however long the query took.
    if max(behind, ahead) <= MAX_SKEW_SECONDS:
        yield Check("clock", True, f"Within {MAX_SKEW_SECONDS} s of the database's.")
    else:
        skew = f"{behind:.0f} s behind" if behind > 0 else f"{ahead:.0f} s ahead of"
        yield Check("clock", False, f"This machine is {skew} the database's. Run NTP on both.")


def check_redis_memory() -> Iterator[Check]:
    from redis import Redis, RedisError

    try:
        with Redis.from_url(str(settings.REDIS_URL), socket_timeout=5, socket_connect_timeout=5) as client:
            memory: Any = client.info("memory")
    except RedisError as error:
        yield Check("Redis memory", False, f"Redis does not say: {error}. Allow this user the command INFO.")
        return
    limit, policy = memory.get("maxmemory", 0), memory.get("maxmemory_policy", "noeviction")
    if limit and policy != "noeviction":
        problem = f"Its policy {policy} drops locks and queued tasks. Set maxmemory-policy to noeviction."
    elif limit and memory["used_memory"] > 0.9 * limit:
        problem = f"It has used over 90 % of its {limit // 2**20} MiB. Raise maxmemory."
    else:
        problem = ""
    yield Check("Redis memory", not problem, problem or "It has room, and evicts nothing.")


def _ask(query: str) -> Any:
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()
