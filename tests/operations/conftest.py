import shutil
import socket

import pytest

from tests.operations.stored import fill, operate
from tests.support.deployments import Deployment


@pytest.fixture(scope="session")
def closed_port():
    """Bound, so that it stays ours, but not listening."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture(scope="session")
def used(tmp_path_factory, closed_port):
    """An embedded server that has stopped. While it ran, `backup` wrote `backup.gz`."""
    folder = tmp_path_factory.mktemp("used")
    with Deployment.embedded(folder, webhook_networks="127.0.0.1") as server:
        server.run = fill(server.api, folder, closed_port)
        server.backup = operate(server, "backup", "backup.gz")
    return server


@pytest.fixture
def data_dir(used, tmp_path):
    """A copy of its data folder."""
    return shutil.copytree(used.data_dir, tmp_path / "data", ignore=shutil.ignore_patterns("agent"))
