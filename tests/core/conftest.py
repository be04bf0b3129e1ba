import pytest

from dstackd.core.coordination import coordinator


@pytest.fixture
def on_redis(settings, redis):
    """Locks and flags live in a real Redis, which the test may stop."""
    settings.REDIS_URL = redis.url
    return redis


@pytest.fixture(params=["in process", "on Redis"])
def either_coordinator(request):
    if request.param == "on Redis":
        request.getfixturevalue("on_redis")
    return coordinator()
