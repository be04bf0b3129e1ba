import pytest

from backends.models import Account
from dstackd.core.models import Project, User
from tests.support.browser import Console


@pytest.fixture
def account(project):
    return Account.objects.create(project=project, name="aws")


@pytest.fixture
def other_project(admin):
    return Project.objects.create(name="other", owner=admin)


@pytest.fixture
def viewer(api_as):
    """Signed in, with the least role in `main` and none in `other`."""
    api_as("vera", "viewer")
    return Console(User.objects.get(name="vera"))
