from contextlib import ExitStack

import pytest

from tests.support.servers import new_server, without_crashes

MODES = [pytest.param(mode, marks=pytest.mark.xdist_group(mode)) for mode in ("embedded", "production")]


@pytest.fixture(scope="package", params=MODES)
def shared_server(request, tmp_path_factory):
    with ExitStack() as stack:
        folder = tmp_path_factory.mktemp(request.param)
        yield stack.enter_context(new_server(stack, request.param, folder, request))


@pytest.fixture
def server(shared_server):
    """A server with four local blocks, shared with other tests. Each leaves it idle, and without a crash."""
    with without_crashes(shared_server):
        yield shared_server
        for run in shared_server.api.post("/api/runs/list", {"only_active": True}):
            api = shared_server.api.using(project=run["project_name"])
            api.stop(run, abort=True)
            api.wait(run)


@pytest.fixture
def deploy(request, tmp_path_factory):
    """Starts a server of the test's own, to kill or to configure: `deploy("embedded", local_blocks=1)`."""
    with ExitStack() as stack:
        yield lambda mode, **settings: stack.enter_context(
            new_server(stack, mode, tmp_path_factory.mktemp(mode), request, **settings)
        )
