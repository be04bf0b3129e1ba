"""Real processes, on PostgreSQL and Redis."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psycopg2
import pytest
from celery import Celery
from redis import Redis

from tests.monitoring.scrapes import Scrape
from tests.support.api import Api
from tests.support.deployments import TOKEN, Deployment
from tests.support.services import free_port
from tests.support.waiting import freeze, wait_until


@pytest.fixture
def server(tmp_path, postgres, redis):
    """Nothing is started yet."""
    server = Deployment.production(
        tmp_path, postgres, redis, local_blocks=None, web_threads=1, worker_threads=1
    )
    server.database_url = server.environment["DSTACKD_DATABASE_URL"]
    yield server
    server.kill()
    assert "Traceback" not in server.log("web", "beat", "beat-2")


@contextmanager
def frozen(process):
    freeze(process.pid)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def locked(server, tables):
    with closing(psycopg2.connect(server.database_url)) as connection:
        connection.cursor().execute(f"LOCK {tables}")
        yield


def test_one_beat_sends_and_the_other_takes_over(server, postgres, redis):
    server.commands["beat-2"] = ["beat"]
    server.start("beat", "beat-2")
    # A sweep that is sent even while there is no work.
    interval = "SELECT interval_id FROM django_celery_beat_periodictask WHERE name = 'prune_code'"
    every_second = f"UPDATE django_celery_beat_intervalschedule SET every = 1 WHERE id IN ({interval})"
    postgres.query(every_second, url=server.database_url)
    postgres.query("UPDATE django_celery_beat_periodictasks SET last_update = now()", url=server.database_url)
    names = {f"gen{process.pid}": name for name, process in server.processes.items()}

    def sole_sender():
        """Of three sweeps in a row. Two beats that both sent would take turns."""

        def find():
            headers = [json.loads(message)["headers"] for message in broker.lrange("dstackd:slow", 0, -1)]
            origins = [one["origin"].partition("@")[0] for one in headers if one["task"] == "prune_code"]
            return len(origins) >= 3 and len(set(origins[:3])) == 1 and names[origins[0]]

        with Redis.from_url(redis.url) as broker:
            broker.flushall()
            return wait_until(find, what="one beat to send alone")

    first = sole_sender()
    with frozen(server.processes[first]):
        assert sole_sender() != first
        mark = len(server.log(first))
    wait_until(lambda: "stands by" in server.log(first)[mark:])
    sole_sender()

    redis.stop()
    wait_until(lambda: "starts over" in server.log("beat", "beat-2"))
    redis.start()
    server.kill(last := sole_sender())
    assert sole_sender() != last


def test_counters_are_shared_and_outlast_processes_and_redis(server, redis):
    port = free_port()
    server.commands["web-2"] = ["web", "--port", str(port)]
    first, second = server.api, Api.over_http(f"http://127.0.0.1:{port}", TOKEN)
    server.start("web", "web-2")

    def listings(api):
        return Scrape(api).total("dstack_server_requests_total", endpoint="/api/runs/list")

    def workers():
        return Scrape(first).by("queue", "dstackd_processes", role="worker")

    def depths():
        return Scrape(second).by("queue", "dstackd_queue_depth")

    for api in (first, second, second):
        api.post("/api/runs/list")
    wait_until(lambda: listings(first) == 3)
    assert listings(second) == 3

    options = {"global_keyprefix": "dstackd:"}
    with Celery(broker=redis.url, broker_transport_options=options, set_as_current=False, fixups=[]) as beat:
        for sweep in ("process_gateways", "process_volumes", "process_fleets"):
            beat.send_task(sweep, queue="fast", ignore_result=True)
    wait_until(lambda: depths() == {"fast": 3, "slow": 0})
    with locked(server, "fleets_upstream"):  # The first task takes the worker's only thread.
        server.start("worker-1")
        wait_until(lambda: workers() == {"fast": 1, "slow": 1} and depths() == {"fast": 2, "slow": 0})
    wait_until(lambda: Scrape(second).total("dstackd_task_duration_seconds_count", outcome="ok") >= 3)

    redis.stop()
    second.post("/api/runs/list")
    wait_until(lambda: listings(second) == 4)
    server.kill("web-2")
    wait_until(lambda: workers() == {"fast": 0, "slow": 0})
    assert (listings(first), Scrape(first).total("dstackd_redis_up")) == (4, 0)

    redis.start()
    wait_until(lambda: workers() == {"fast": 1, "slow": 1})
    assert listings(first) == 4


def test_readiness_names_the_part_that_is_missing_or_hangs(server, postgres, redis):
    def wait_for(status, **faults):
        def is_reached():
            reply = server.api.using(token="").request("/readiness", b"", method="GET")
            return (reply.status, reply.json["checks"]) == (status, all_well | faults)

        wait_until(is_reached, what=f"readiness to be {status} {faults}")

    all_well = {"database": "ok", "redis": "ok", "beat": "ok"}
    server.start("web")
    wait_for(503, beat="failed")
    server.start("beat")
    wait_for(200)

    with ThreadPoolExecutor() as pool, locked(server, "monitoring_presence, core_token"):
        pool.submit(server.api.post, "/api/runs/list")  # It takes the web process's only thread.
        blocked = "SELECT 1 FROM pg_locks WHERE relation = 'core_token'::regclass AND NOT granted"
        wait_until(lambda: postgres.query(blocked, url=server.database_url))
        wait_for(503, database="failed", beat="unknown")
    wait_for(200)

    server.kill("beat", number=signal.SIGTERM)
    with frozen(redis.process):
        wait_for(503, redis="failed", beat="failed")
    assert server.api.request("/healthcheck", b"", method="GET").status == 200
