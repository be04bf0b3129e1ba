import pytest

from tests.backends.test_contract import make_backend


@pytest.fixture
def cloud(start_cloud):
    return start_cloud("vastai")


@pytest.fixture
def backend(cloud):
    return make_backend(cloud)
