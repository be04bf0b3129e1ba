import pytest

from tests.backends.runpod.support import make_backend


@pytest.fixture
def cloud(start_cloud):
    return start_cloud("runpod")


@pytest.fixture
def backend(cloud):
    return make_backend(cloud)
