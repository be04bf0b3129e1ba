import pytest

from tests.backends.nebius.support import make_backend


@pytest.fixture
def cloud(start_cloud):
    return start_cloud("nebius")


@pytest.fixture
def backend(cloud):
    return make_backend(cloud)
