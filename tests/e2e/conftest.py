from contextlib import ExitStack

import pytest

from tests.support.deployments import Deployment
from tests.support.services import Redis

MODES = [pytest.param(mode, marks=pytest.mark.xdist_group(mode)) for mode in ("embedded", "production")]


def _deploy(stack, mode, folder, request, **settings):
    if mode == "embedded":
        deployment = Deployment.embedded(folder, **settings)
    else:
        redis = stack.enter_context(Redis())
        deployment = Deployment.production(folder, request.getfixturevalue("postgres"), redis, **settings)
        deployment.redis = redis
    return stack.enter_context(deployment)


@pytest.fixture(scope="session", params=MODES)
def shared_server(request, tmp_path_factory):
    with ExitStack() as stack:
        yield _deploy(stack, request.param, tmp_path_factory.mktemp(request.param), request)


@pytest.fixture
def server(shared_server):
    """A server with four local blocks, shared with other tests. Each leaves it idle, and without a crash."""
    logged = {name: len(shared_server.log(name)) for name in shared_server.commands}
    yield shared_server
    api = shared_server.api
    for run in api.post("/api/runs/list", {"only_active": True}):
        api.using(project=run["project_name"]).stop(run, abort=True)
        api.using(project=run["project_name"]).wait(run)
    for name, length in logged.items():
        assert "Traceback" not in shared_server.log(name)[length:]


@pytest.fixture
def deploy(request, tmp_path_factory):
    """Starts a server of the test's own, to kill or to configure: `deploy("embedded", local_blocks=1)`."""
    with ExitStack() as stack:
        yield lambda mode, **settings: _deploy(
            stack, mode, tmp_path_factory.mktemp(mode), request, **settings
        )
