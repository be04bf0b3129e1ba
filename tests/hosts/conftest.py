from contextlib import ExitStack, contextmanager

import pytest
import yaml

from tests.hosts.marks import HASTY_SETTINGS
from tests.support.api import add_project
from tests.support.cloud_hosts import LabHosts, point_at
from tests.support.clouds import new_cloud
from tests.support.fleets import SshFleet
from tests.support.lab import Lab
from tests.support.servers import new_server, without_crashes


@contextmanager
def _deployed(mode, folder, request, **settings):
    with ExitStack() as stack:
        server = new_server(stack, mode, folder, request, **{"local_blocks": 0} | settings)
        with without_crashes(server), server:
            yield server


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
    with without_crashes(request.getfixturevalue(f"{group}_server")) as server:
        yield server


@pytest.fixture
def api(server, lab):
    """A project of the test's own. Its runs and fleets are ended while its hosts are still there."""
    api = add_project(server.api)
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


@pytest.fixture
def deploy_with_cloud(request, lab, tmp_path):
    """Starts a cloud, and a server that has it as a backend: from a file if embedded, else by the API."""

    def start(kind, mode):
        cloud = stack.enter_context(new_cloud(kind, hosts=LabHosts(lab)))
        server = point_at(new_server(stack, mode, tmp_path, request, local_blocks=0), cloud)
        if mode == "embedded":
            config = {"projects": [{"name": "main", "backends": [cloud.config]}]}
            (tmp_path / "config.yml").write_text(yaml.dump(config))
            server.commands["up"] += ["--config", "config.yml"]
        stack.enter_context(without_crashes(server))
        stack.enter_context(server)
        if mode == "production":
            server.api.post("backends/create", cloud.config)
        return cloud, server

    with ExitStack() as stack:
        yield start
