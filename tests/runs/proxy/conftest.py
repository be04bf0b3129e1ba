from uuid import uuid4

import pytest

from tests.support.deployments import Deployment
from tests.support.proxied import Proxied
from tests.support.services import Redis, free_port

HASTY = {
    # Longer than a stall of the machine, since sound requests pass through it too.
    "DSTACKD_CLIENT_TIMEOUT_SECONDS": "7",
    "DSTACKD_REPLICA_TIMEOUT_SECONDS": "7",
    "DSTACKD_WAKE_SECONDS": "1",
    "DSTACKD_SERVICES_HOST": "apps.test",
}


@pytest.fixture(scope="package")
def shared_server(postgres, tmp_path_factory):
    """It has a second web process, at `hasty_url`, with short time limits and a host name for services."""
    with Redis() as redis:
        server = Deployment.production(tmp_path_factory.mktemp("proxy"), postgres, redis, local_blocks=12)
        del server.commands["worker-2"]
        with server:
            port, database = free_port(), server.environment["DSTACKD_DATABASE_URL"]
            server.commands["hasty"], server.hasty_url = (
                ["web", "--port", str(port)],
                f"http://127.0.0.1:{port}",
            )
            server.environment |= HASTY
            server.start("hasty")
            server.redis, server.database = redis, database.rpartition("/")[2]
            server.query = lambda sql, *parameters: postgres.query(sql, parameters or None, url=database)
            yield server


@pytest.fixture
def server(shared_server):
    """Whatever clients and replicas do, the web processes log no error."""
    logged = {name: len(shared_server.log(name)) for name in ("web", "hasty")}
    yield shared_server
    for name, length in logged.items():
        news = shared_server.log(name)[length:]
        assert not any(sign in news for sign in ("Traceback", " ERROR ", "uvicorn")), news


@pytest.fixture(scope="package")
def shared_services(shared_server):
    limits = [
        {"prefix": "/limited", "rps": 1 / 60, "burst": 2, "key": {"type": "header", "header": "X-Key"}},
        {"prefix": "/limited/less", "rps": 1e6, "burst": 1000},
        {"prefix": "/once", "rps": 1 / 60},
    ]
    model = {"name": "org/chatty", "format": "openai", "prefix": "/api/"}
    services = [
        Proxied(shared_server.url, shared_server.api, rate_limits=limits, model=model),
        Proxied(shared_server.url, shared_server.api, auth=False),
    ]
    return [service.ready() for service in services]


@pytest.fixture
def service(server, shared_services):
    return shared_services[0]


@pytest.fixture
def open_service(server, shared_services):
    return shared_services[1]


@pytest.fixture
def launch(server):
    """Submits a service of the test's own."""
    services = []

    def submit(*commands, **fields):
        services.append(Proxied(server.url, server.api, *commands, **fields))
        return services[-1]

    yield submit
    for each in services:
        each.end()


@pytest.fixture
def new_user(server):
    """Returns a new user's name and the header for their token."""

    def create(*, is_member):
        name = f"u-{uuid4().hex[:8]}"
        token = server.api.post("/api/users/create", {"username": name, "global_role": "user"})["creds"][
            "token"
        ]
        if is_member:
            members = [{"username": name, "project_role": "user"}]
            server.api.post("/api/projects/main/add_members", {"members": members})
        return name, f"Bearer {token}"

    return create
