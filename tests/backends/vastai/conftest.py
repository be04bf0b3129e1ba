import pytest


@pytest.fixture
def cloud(start_cloud):
    return start_cloud("vastai")
