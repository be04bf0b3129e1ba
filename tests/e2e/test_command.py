"""The `dstackd` command: what it prints, how it ends, and its roles."""

import http.client
import json
import os
import re
import shlex
import signal
import stat
import subprocess
import sys
from contextlib import closing
from urllib.parse import urlsplit

import psutil
import pytest
from redis import Redis

from tests.support import migrated
from tests.support.api import Api, latest
from tests.support.clients import CLIENT_VERSIONS, REPOSITORY, Client
from tests.support.deployments import Deployment, server_environment
from tests.support.waiting import wait_until

BODY_LIMIT = 8 * 2**20


def printed_token(server):
    return re.findall(r"--token (\S+)", server.log())[-1]


def restart(server):
    server.kill(number=signal.SIGTERM)
    server.start()


def test_up_prints_a_line_that_signs_the_client_in(deploy, tmp_path):
    server = deploy("embedded", admin_token="it's$odd", migrates=True)
    ready, admin, sign_in, line = server.log().strip().splitlines()
    assert ready == "dstackd is ready."
    assert admin.split() == ["Admin:", f"{server.url}/admin/"]
    assert "as admin" in sign_in
    client = Client(CLIENT_VERSIONS[0], tmp_path)
    client.cli(*shlex.split(line.partition("dstack ")[2]))
    assert "local" in client.cli("fleet")


def test_a_generated_token_is_private_and_reused(deploy):
    server = deploy("embedded", admin_token=None)
    token, kept = printed_token(server), server.data_dir / "admin-token"
    assert kept.read_text() == f"{token}\n"
    assert stat.S_IMODE(kept.stat().st_mode) == 0o600
    restart(server)
    assert printed_token(server) == token
    assert server.api.using(token=token).post("/api/users/get_my_user")["username"] == "admin"


def test_changing_the_configured_token_revokes_the_old_one(deploy):
    server = deploy("embedded")
    assert not (server.data_dir / "admin-token").exists()
    server.environment["DSTACKD_ADMIN_TOKEN"] = "the-next-token"
    restart(server)
    server.api.refused("/api/users/get_my_user", status=403)
    assert Api.over_http(server.url, "the-next-token").post("/api/users/get_my_user")["username"] == "admin"


def test_a_signal_stops_the_server_and_the_next_start_picks_up_its_job(deploy):
    server = deploy("embedded")
    gate = server.folder / "gate"
    run = server.api.submit("printf once", f"until [ -e {gate} ]; do sleep 0.02; done", "printf ' and on'")
    server.api.wait_for_output(run, b"once")
    for number in (signal.SIGTERM, signal.SIGINT):
        assert server.kill(number=number) == [0]
        server.start()
    gate.touch()
    finished = server.api.wait(run)
    assert (finished["status"], latest(finished)["id"]) == ("done", latest(run)["id"])
    assert server.api.logs(run) == b"once and on"
    assert "Traceback" not in server.log()


def test_a_signal_stops_the_server_whichever_thread_it_lands_on(deploy):
    process = deploy("embedded").processes["up"]
    thread_id = min({thread.id for thread in psutil.Process(process.pid).threads()} - {process.pid})

    os.kill(thread_id, signal.SIGTERM)  # It is for the whole process, but the kernel prefers this thread.

    assert process.wait(30) == 0


def test_up_runs_every_role_on_postgresql_and_redis(tmp_path, postgres, redis):
    url = migrated.create_postgres_database(postgres)
    with Deployment.embedded(tmp_path, database_url=url, redis_url=redis.url) as server:
        assert server.api.wait(server.api.submit())["status"] == "done"
        assert postgres.query("SELECT status FROM runs_run", url=url) == [("done",)]
        assert not (server.data_dir / "dstackd.db").exists()


def test_beat_sweeps_up_what_no_nudge_announces(server):
    """Nothing but a sweep notices that a run's time to wait is over."""
    run = server.api.submit(fleets=["absent"], retry={"on_events": ["no-capacity"], "duration": 1})
    assert server.api.wait(run, timeout=60)["status"] == "failed"
    assert not list(server.folder.glob("celerybeat*"))


def test_processes_migrate_side_by_side_and_workers_share_out_the_queues(tmp_path, postgres, redis):
    server = Deployment.production(tmp_path, postgres, redis, migrates=True)
    server.commands |= {"worker-1": ["worker", "--queue", "fast"], "worker-2": ["worker", "--queue", "slow"]}
    with server:
        assert [project["project_name"] for project in server.api.post("/api/projects/list")] == ["main"]
        assert [len(fleet["instances"]) for fleet in server.api.post("fleets/list")] == [1]
        assert "Working on the queues: slow\n" in server.log("worker-2")
        assert server.api.wait(server.api.submit())["status"] == "done"

        assert server.kill("worker-1", number=signal.SIGTERM) == [0]
        run = server.api.submit()
        wait_until(lambda: redis_queue_length(redis, "fast"), what="a nudge that nobody takes")
        assert server.api.get(run)["status"] == "submitted"

        assert server.kill(number=signal.SIGTERM) == [0, 0, 0]
        assert "Traceback" not in server.log()


def redis_queue_length(redis, queue):
    with Redis.from_url(redis.url) as connection:
        return connection.llen(f"dstackd:{queue}")


@pytest.mark.parametrize("command", ["check", "migrate"])
def test_manage_py_works_on_a_new_data_folder(tmp_path, command):
    process = subprocess.run(
        [sys.executable, REPOSITORY / "manage.py", command],
        env=server_environment(tmp_path),
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stderr) == (0, "")


OVERSIZED = {
    "with its length": ({}, b" " * (BODY_LIMIT + 1)),
    "in chunks": ({}, [b" " * 2**20] * 9),
    "announced and never sent": ({"Content-Length": str(2**40), "Expect": "100-continue"}, None),
}


@pytest.mark.parametrize(("headers", "body"), OVERSIZED.values(), ids=OVERSIZED.keys())
def test_an_oversized_body_is_refused(server, headers, body):
    with closing(http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)) as connection:
        authorization = {"Authorization": f"Bearer {server.api.token}"}
        connection.request("POST", "/api/runs/list", body, headers | authorization)
        response = connection.getresponse()
        assert response.status == 413
        assert json.load(response) == {
            "detail": [{"msg": "The request's body is over the limit of 8 MiB.", "code": "error"}]
        }


def test_a_body_at_the_limit_is_taken(server):
    assert server.api.post("fleets/list", b"{}".ljust(BODY_LIMIT))
