"""A test that asks for `engine` or `docker` runs on a real engine too. The others need the stand-in."""

import pytest

from tests.support.engine import LocalEngine, real_engine

from .driver import Docker


@pytest.fixture(scope="session")
def shared_stand_in(tmp_path_factory):
    with LocalEngine(tmp_path_factory.mktemp("engine")) as engine:
        yield engine


@pytest.fixture(scope="session")
def engine(request):
    return real_engine() or request.getfixturevalue("shared_stand_in")


@pytest.fixture
def docker(host, engine):
    with Docker(host, engine) as docker:
        yield docker


@pytest.fixture
def stand_in(host, shared_stand_in):
    with Docker(host, shared_stand_in) as docker:
        yield docker


@pytest.fixture
def alone(host, tmp_path_factory):
    """On a stand-in of the test's own, which has no image yet and may be broken."""
    with LocalEngine(tmp_path_factory.mktemp("engine")) as engine, Docker(host, engine) as docker:
        yield docker
