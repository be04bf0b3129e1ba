import pytest

from tests.backends.support import make_backend


@pytest.fixture
def backend(cloud):
    return make_backend(cloud)
