from collections.abc import Iterator
from pathlib import Path

import pytest

from .driver import Host, Link


@pytest.fixture
def host(tmp_path: Path) -> Iterator[Host]:
    host = Host(tmp_path)
    yield host
    host.clean_up()


@pytest.fixture
def link(host: Host) -> Link:
    return host.connect()
