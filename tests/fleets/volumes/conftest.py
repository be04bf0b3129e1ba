import pytest

from tests.fleets.volumes.yard import Yard


@pytest.fixture
def yard(api, estate, cloud):
    return Yard(api, estate, cloud)
