import pytest

from tests.support.lab import Lab


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab
