"""What keeps processes apart and wakes them: Redis, or its twin inside one embedded process."""

from functools import cache

from django.conf import settings

from dstackd.core.coordination.in_process import InProcessCoordinator
from dstackd.core.coordination.interface import Coordinator, Unavailable

__all__ = ["Coordinator", "Unavailable", "coordinator"]


def coordinator() -> Coordinator:
    return _coordinator_for(settings.REDIS_URL)


@cache
def _coordinator_for(redis_url: str | None) -> Coordinator:
    if redis_url is None:
        return InProcessCoordinator()
    from dstackd.core.coordination.on_redis import RedisCoordinator  # Embedded never loads the library.

    return RedisCoordinator(redis_url)
