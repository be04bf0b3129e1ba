import pytest


@pytest.fixture
def cloud(start_cloud):
    return start_cloud("kubernetes")


@pytest.fixture
def east(cloud):
    return cloud.regions["east"]
