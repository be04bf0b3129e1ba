"""`runs/wait`, on a real web server in this process, with Redis between it and the test's commits."""

import http.client
import json
import socket
import threading
from contextlib import ExitStack, closing

import pytest
import uvicorn
from django.db import connection, transaction
from django.utils import timezone

from dstackd.asgi import application
from runs.api import watching
from runs.models import Run
from runs.proxy.client_connections import ClientConnection
from tests.support.api import Api
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)

NEVER = 3600


class Web:
    def __init__(self, token, stack):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=512))
        self.address, self._stack = listener.getsockname(), stack
        self.api = Api.over_http("http://{}:{}".format(*self.address), token)
        options = {"lifespan": "off", "ws": "none", "log_config": None, "access_log": False}
        self.server = uvicorn.Server(uvicorn.Config(application, http=ClientConnection, **options))
        self.thread = threading.Thread(target=self.server.run, args=[[listener]])
        self.thread.start()
        stack.callback(self.stop)
        self.seated = 0

    def stop(self):
        self.server.should_exit = True
        self.thread.join()

    def wait(self, count=1, *, token=None, **body):
        """Return the connections, once the server holds their requests."""
        expected, clients = self.seated + count, []
        for _ in range(count):
            client = self._stack.enter_context(closing(http.client.HTTPConnection(*self.address, timeout=60)))
            headers = {"Authorization": f"Bearer {token or self.api.token}"}
            client.request(
                "POST", "/api/project/main/runs/wait", json.dumps({"timeout": 300} | body), headers
            )
            clients.append(client)
        wait_until(lambda: self.seated == expected, what="the requests to wait")
        return clients

    @property
    def requests(self):
        return len(self.server.server_state.tasks)


def answer(client, status=200):
    response = client.getresponse()
    assert response.status == status
    return json.load(response)


@pytest.fixture
def web(api, redis, settings, monkeypatch):
    """Unless a test says otherwise, only a wake-up ends a wait."""
    settings.REDIS_URL = f"{redis.url}?socket_timeout=60"  # A stall must lose no wake-up.
    monkeypatch.setattr("dstackd.core.coordination.on_redis.TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(watching, "REREAD_SECONDS", NEVER)
    sit_out = watching.sit_out

    async def counted(*arguments):
        web.seated += 1
        return await sit_out(*arguments)

    monkeypatch.setattr(watching, "sit_out", counted)
    began_at = timezone.now()
    with ExitStack() as stack:
        web = Web(api.token, stack)
        yield web
    with connection.cursor() as cursor:  # The server's threads outlive it, and would keep the database open.
        others = "datname = current_database() AND pid <> pg_backend_pid() AND backend_start > %s"
        cursor.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}", [began_at])


def test_each_wait_ends_at_its_own_change_with_what_get_gives(web, api, estate):
    run = api.submit(name="train")
    (changed,) = web.wait(run_name="train", version=run["version"])
    (running,) = web.wait(run_name="train", statuses=["running"])
    (finished,) = web.wait(id=run["id"])

    estate.add_host()
    estate.settle()
    assert answer(changed)["version"] > run["version"]
    estate.start(run)
    told, got = answer(running), web.api.get(run)
    assert (told.keys(), told["status"], told["jobs"]) == (got.keys(), "running", got["jobs"])
    estate.end(run)
    assert answer(finished)["status"] == "done"


def test_what_has_happened_already_and_a_time_limit_end_it_too(web, api, estate):
    run, ended = api.submit(name="train", retry=True), api.submit(name="ended")
    api.stop(ended)
    estate.settle()
    version = api.get(run)["version"]

    for body in ({"version": version + 1}, {"statuses": ["submitted"]}, {"timeout": 0}):
        assert web.api.post("runs/wait", {"run_name": "train", "timeout": 300} | body)["version"] == version
    assert web.api.post("runs/wait", {"run_name": "ended", "statuses": ["running"]})["status"] == "terminated"
    assert web.api.refused("runs/wait", {"run_name": "none"}).code == "resource_not_exists"
    assert web.seated == 0
    assert answer(*web.wait(run_name="train", timeout=0.05))["status"] == "submitted"


def test_many_wait_without_a_thread_or_a_connection_and_end_when_they_leave_or_it_stops(web, api, settings):
    api.submit(name="train")
    clients = web.wait(100, run_name="train")

    assert len(clients) > settings.WEB_THREADS
    assert web.api.post("runs/get", {"run_name": "train"})["status"] == "submitted"
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
        assert cursor.fetchone()[0] < len(clients) / 2
    for client in clients[3:]:
        client.close()
    wait_until(lambda: web.requests == 3, what="the requests of those who left to end")
    web.stop()
    assert [answer(client)["status"] for client in clients[:3]] == ["submitted"] * 3


def test_a_lost_wake_up_only_delays_it_and_a_new_run_of_the_name_is_not_taken_for_it(web, api, monkeypatch):
    monkeypatch.setattr(watching, "REREAD_SECONDS", 0.05)
    old = api.submit(name="train")
    (client,) = web.wait(run_name="train")

    with transaction.atomic():  # Behind the back of `atomic_changes`, so nobody is told.
        Run.objects.update(status="done", finished_at=timezone.now())
        monkeypatch.setattr("dstackd.core.changes.send_nudges", lambda *_: None)
        api.submit(name="train")

    assert answer(client).items() >= {"id": old["id"], "deleted": True}.items()


def test_a_member_who_is_removed_meanwhile_learns_nothing(web, api, api_as, estate):
    run = api.submit(name="train")
    (client,) = web.wait(run_name="train", token=api_as("ann", "viewer").token)

    api.post("/api/projects/main/remove_members", {"usernames": ["ann"]})
    api.stop(run)
    estate.settle()

    assert "role" in answer(client, 403)["detail"][0]["msg"]
