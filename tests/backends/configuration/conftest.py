import threading

import pytest

from backends.actions import withdrawing
from dstackd.command.first_run import ensure_installation
from dstackd.core.errors import Refused
from tests.support.clouds import connect


@pytest.fixture(autouse=True)
def installation(request):
    if "project" in request.fixturenames:
        request.getfixturevalue("project")
        ensure_installation()


@pytest.fixture
def account(api, cloud):
    return connect(api, cloud)


@pytest.fixture
def occupied(cloud):
    """Stands for a higher app that has a machine in the cloud's second region."""

    def refuse(account, kept_regions, **_):
        if cloud.REGIONS[1] not in (kept_regions or ()):
            raise Refused("It still has a machine.")

    withdrawing.connect(refuse)
    yield
    withdrawing.disconnect(refuse)


@pytest.fixture
def hang(cloud):
    """Call it to have the cloud's next request hang. It returns what ends that."""
    released = threading.Event()

    def start():
        cloud.hook("before", "other", lambda: released.wait(60))
        return released.set

    yield start
    released.set()
