import pytest

from tests.backends.aws.support import make_backend


@pytest.fixture
def backend(cloud):
    return make_backend(cloud)
