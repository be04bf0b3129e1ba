import pytest

from tests.backends.gcp.support import make_backend


@pytest.fixture
def cloud(start_cloud):
    return start_cloud("gcp")


@pytest.fixture
def backend(cloud):
    return make_backend(cloud)
