import gc
import os
import signal
from contextlib import ExitStack
from datetime import timedelta

import psutil
import pytest
from django.conf import settings
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings
from hypothesis.internal.conjecture import providers

from backends import calls
from dstackd.core.actions.projects import create_project
from dstackd.core.actions.users import add_token, create_user
from dstackd.core.models import GlobalRole, Member
from tests.support import migrated, waiting
from tests.support.api import Api
from tests.support.clock import hold_clock
from tests.support.cloud_estate import CloudEstate
from tests.support.clouds import new_cloud, publish_catalogue
from tests.support.deployments import Deployment
from tests.support.estate import Estate
from tests.support.services import Postgres, Redis

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
hypothesis_settings.load_profile("seeded")
# It would also draw the constants of loaded modules, and so examples would depend on the tests before.
providers._get_local_constants = lambda: providers._local_constants

Deployment.FORKS = True
waiting.LONGEST_PAUSE_SECONDS = 0.4
gc.set_threshold(20_000)  # As in the server.
# A shell ignores it for a background command, and the programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each process that meets Kubernetes starts an API server, so only one does."""
    for item in items:
        if "kubernetes" in item.nodeid and not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group("kubernetes"))


def pytest_collection_finish():
    gc.freeze()  # Modules and tests stay to the end, so the collector need not look at them again.


def pytest_runtest_logfinish():
    """Cached backends stay connected to earlier tests' clouds, and `select` takes no descriptor past 1023."""
    if psutil.Process().num_fds() > 300:
        calls.forget_backends()
        gc.collect()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"In CI, a skipped test is a failure: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def redis():
    with Redis() as server:
        yield server


@pytest.fixture(scope="session")
def django_db_modify_db_settings(postgres):
    """Django is given a migrated database to keep, which spares each process the migrations."""
    name = migrated.create_postgres_database(postgres).rpartition("/")[2]
    settings.DATABASES["default"]["PORT"] = postgres.port
    settings.DATABASES["default"]["TEST"]["NAME"] = name


@pytest.fixture(scope="session")
def django_db_keepdb():
    return True


@pytest.fixture
def admin(db):
    return create_user("admin", global_role=GlobalRole.ADMIN, actor=None)


@pytest.fixture
def project(admin):
    return create_project("main", owner=admin, actor=None)


@pytest.fixture
def api(admin, project):
    """The API as the global admin, inside this process. No loop runs unless the test calls it."""
    return Api.in_process(add_token(admin, actor=None))


@pytest.fixture
def api_as(project):
    """Makes a user with no global role, and with `role` in the project if given."""

    def make(name, role=None):
        user = create_user(name, global_role=GlobalRole.USER, actor=None)
        if role is not None:
            Member.objects.create(project=project, user=user, role=role)
        return Api.in_process(add_token(user, actor=None))

    return make


@pytest.fixture
def held_clock(monkeypatch):
    hold_clock(monkeypatch)


@pytest.fixture
def estate(project, held_clock):
    return Estate(project)


@pytest.fixture
def start_cloud(monkeypatch, settings, tmp_path):
    """Starts a stand-in cloud of a type, and points this process's SDK and catalogue at it."""
    settings.CATALOGUE_URL = str(tmp_path / "catalogue")
    # A stall of the machine must not pass for a provider that hangs.
    monkeypatch.setattr("backends.asking.TIME_LIMIT", timedelta(minutes=1))
    monkeypatch.setattr("backends.actions.FIRST_SURVEY_TIME_LIMIT", timedelta(minutes=1))
    monkeypatch.setattr("backends.runpod.api.LISTENING_SECONDS", 60)

    def start(kind):
        cloud = stack.enter_context(new_cloud(kind))
        publish_catalogue(tmp_path / "catalogue", kind, cloud.catalogue())
        for name, value in cloud.environment.items():
            if name.startswith("DSTACKD_"):
                setattr(settings, name.removeprefix("DSTACKD_"), value)
            else:
                monkeypatch.setenv(name, value)
        return cloud

    with ExitStack() as stack:
        yield start


@pytest.fixture
def cloud(request, start_cloud):
    """AWS, unless the test is marked `on_every_cloud`."""
    return start_cloud(getattr(request, "param", "aws"))


@pytest.fixture
def sky(project, api, cloud, held_clock):
    """The project's estate, with the `cloud` as a backend."""
    return CloudEstate(project, api, cloud)
