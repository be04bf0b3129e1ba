"""For fixtures: a server in either mode, and a watch on its log."""

from contextlib import contextmanager

from tests.support.deployments import Deployment
from tests.support.services import Redis


def new_server(stack, mode, folder, request, **settings):
    """It is not started yet. In production it has a `redis` of its own, which ends with the `ExitStack`."""
    if mode == "embedded":
        return Deployment.embedded(folder, **settings)
    postgres, redis = request.getfixturevalue("postgres"), stack.enter_context(Redis())
    server = Deployment.production(folder, postgres, redis, **settings)
    server.redis = redis
    return server


@contextmanager
def without_crashes(server):
    """Fails on the way out if one of its processes has logged a traceback meanwhile."""
    marks = {name: len(server.log(name)) for name in server.commands}
    yield server
    for name in server.commands:
        news = server.log(name)[marks.get(name, 0) :]
        assert "Traceback" not in news, f"{name}: {news}"
