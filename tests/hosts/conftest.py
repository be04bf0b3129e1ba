from contextlib import ExitStack, contextmanager
from uuid import uuid4

import pytest

from tests.hosts.marks import HASTY_SETTINGS
from tests.support.deployments import Deployment
from tests.support.fleets import SshFleet
from tests.support.lab import Lab
from tests.support.services import Redis


@contextmanager
def _deployed(mode, folder, request, **settings):
    settings = {"local_blocks": 0, **settings}
    with ExitStack() as stack:
        if mode == "embedded":
            deployment = Deployment.embedded(folder, **settings)
        else:
            postgres, redis = request.getfixturevalue("postgres"), stack.enter_context(Redis())
            deployment = Deployment.production(folder, postgres, redis, **settings)
        yield stack.enter_context(deployment)
        assert "Traceback" not in deployment.log()


@pytest.fixture(scope="session")
def shared_lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    shared_lab.clear()


@pytest.fixture(scope="session")
def patient_server(request, tmp_path_factory):
    with _deployed("production", tmp_path_factory.mktemp("patient"), request) as server:
        yield server


@pytest.fixture(scope="session")
def hasty_server(request, tmp_path_factory):
    with _deployed("production", tmp_path_factory.mktemp("hasty"), request, **HASTY_SETTINGS) as server:
        yield server


@pytest.fixture(scope="module")
def apart_server(request, tmp_path_factory):
    with _deployed("production", tmp_path_factory.mktemp("apart"), request) as server:
        yield server


@pytest.fixture
def server(request):
    """The shared server that the test's mark names. Only `hasty` has other time limits than the default."""
    (group,) = request.node.get_closest_marker("xdist_group").args
    server = request.getfixturevalue(f"{group}_server")
    logged = {name: len(server.log(name)) for name in server.commands}
    yield server
    for name, length in logged.items():
        assert "Traceback" not in server.log(name)[length:]


@pytest.fixture
def api(server, lab):
    """A project of the test's own. Its runs and fleets are ended while its hosts are still there."""
    api = server.api.using(project=f"p-{uuid4().hex[:8]}")
    api.post("/api/projects/create", {"project_name": api.project})
    yield api
    for run in api.post("/api/runs/list", {"project_name": api.project, "only_active": True}):
        api.stop(run, abort=True)
        api.wait(run)
    for fleet in api.post("fleets/list"):
        api.request("fleets/delete", {"names": [fleet["name"]]})


@pytest.fixture
def fleet(api):
    return SshFleet(api)


@pytest.fixture
def deploy(request, lab, tmp_path_factory):
    """Starts a server of the test's own, to kill or to configure."""
    with ExitStack() as stack:
        yield lambda mode, **settings: stack.enter_context(
            _deployed(mode, tmp_path_factory.mktemp(mode), request, **settings)
        )
