"""Choosing a replica, letting go of one, and waking one."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from select import POLLIN, poll

import psutil

from runs.proxy.traffic import MAX_WAITING
from tests.runs.proxy.marks import shares_server
from tests.support.proxied import SERVE, connect, fetch, is_running
from tests.support.waiting import freeze, wait_until

pytestmark = shares_server

SCALING = {"metric": "rps", "target": 1000}


def counted(server, service):
    [[total]] = server.query(
        "SELECT sum(count) FROM fleets_requestcount WHERE owner_id = %s", service.run["id"]
    )
    return total


def test_connections_are_kept_alive_and_only_a_repeatable_request_is_sent_again(service):
    assert len({service.call().json["connection"] for _ in range(5)}) == 1

    for method, sendings in {"POST": 1, "GET": 3}.items():
        answer = service.raw("", method, tag=f"dropped-{method}")
        assert (answer.status, service.seen(f"dropped-{method}")) == (502, sendings)
        assert "closed the connection" in answer.message

    service.raw("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")  # It closes what it said it would keep.
    assert service.call().status == 200


def test_the_least_busy_replica_is_chosen_and_one_that_refuses_is_passed_over(launch):
    service = launch(replicas=2).ready(2)
    assert sorted(Counter(service.call().json["replica"] for _ in range(6)).values()) == [3, 3]
    with service.events() as stream:
        [free] = {service.call().json["replica"] for _ in range(6)}
        assert free != stream.replica

        assert service.call("/deafen").json == free
        wait_until(lambda: not psutil.Process(free).net_connections())
        answers = [service.call("/", "POST", bytes(size)).json for size in (1, 2**20, 1)]
        assert [(each["replica"], each["size"]) for each in answers] == [
            (stream.replica, size) for size in (1, 2**20, 1)
        ]

    service.call("/deafen")
    answer = wait_until(lambda: (answer := service.call()).status != 200 and answer)
    assert (answer.status, "takes connections. Nothing listens" in answer.message) == (502, True), answer


def test_a_service_without_a_ready_replica_says_why(launch):
    service = launch(probes=[{"type": "http", "url": "/raw?text=HTTP/1.1+500+No%0d%0a%0d%0a", "interval": 1}])
    answer = wait_until(lambda: b"500" in (answer := service.call()).content and answer)
    assert (answer.status, answer.headers["Retry-After"]) == (503, "5")
    assert "has no ready replica. It is running. Replica 0 has not passed its probes yet." in answer.message


def test_a_replica_stops_only_once_both_web_processes_have_let_go(server, launch, tmp_path):
    service = launch(replicas=2).ready(2).ready(2, url=server.hasty_url)
    with ExitStack() as stack:
        streams = {
            gate: [stack.enter_context(service.events(tmp_path / gate, url=url)) for _ in range(2)]
            for gate, url in {"one": server.url, "two": server.hasty_url}.items()
        }
        replicas = {stream.replica for stream in streams["one"]}
        service.apply(replicas=1)
        wait_until(
            lambda: "Replica gets no more requests" in service.api.events(within_runs=[service.run["id"]])
        )

        for (gate, opened), holders in zip(streams.items(), (1, 0), strict=True):
            assert (service.job_statuses(), all(map(is_running, replicas))) == (
                ["running", "terminating"],
                True,
            )
            (tmp_path / gate).touch()
            assert [stream.read() for stream in opened] == [b"data: last\n\n"] * 2
            question = (
                "SELECT count(*) FROM runs_replicause JOIN runs_job j ON j.id = job_id "
                "WHERE run_id = %s AND registered_at IS NULL"
            )
            wait_until(lambda left=holders, sql=question: server.query(sql, service.run["id"]) == [(left,)])

    wait_until(lambda: service.job_statuses() == ["running", "terminated"])
    assert is_running(service.call().json["replica"])


def test_only_admitted_requests_wake_a_service_and_both_web_processes_count(
    server, service, launch, tmp_path
):
    limits = [{"prefix": "/once", "rps": 1 / 60}]
    hold = f"until [ -e {tmp_path}/gate ]; do sleep 0.05; done"
    sleeper = launch(hold, SERVE, replicas="0..2", scaling=SCALING, rate_limits=limits)
    witness = launch("sleep 600", replicas="0..1", scaling=SCALING)

    assert [sleeper.call(Authorization=token).status for token in (None, "Bearer wrong")] == [401, 403]
    late = witness.call(url=server.hasty_url)  # By then the counts have been flushed.
    assert (late.status, "was woken, but had no ready replica within 1 s" in late.message) == (503, True)
    with closing(connect(server.url)) as flushed:
        flushed.request("GET", f"{witness.prefix}/", headers=witness.headers())
        wait_until(lambda: counted(server, witness) == 2)
    assert (counted(server, sleeper), sleeper.job_statuses()) == (None, [])

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(sleeper.call, "/once", "POST", bytes(2**20))
        rows = "SELECT count(*) FROM fleets_requestcount WHERE count = 0 AND owner_id = %s"
        wait_until(lambda: server.query(rows, sleeper.run["id"]) >= [(1,)])  # It keeps saying that it waits.
        (tmp_path / "gate").touch()
        assert waiting.result().json["size"] == 2**20

    assert sleeper.call("/once").status == 429
    assert [sleeper.call(url=url).status for url in (server.url, server.hasty_url) * 2] == [200] * 4
    wait_until(lambda: counted(server, sleeper) >= 5)
    assert (counted(server, sleeper), counted(server, service)) == (5, None)


def test_only_so_many_wait_and_they_learn_of_a_stop(launch):
    service, waiting, answered = launch("sleep 600", replicas="0..1", scaling=SCALING), {}, poll()
    with ExitStack() as stack:
        for _ in range(MAX_WAITING + 1):
            connection = stack.enter_context(closing(connect(service.url)))
            connection.request("GET", f"{service.prefix}/", headers=service.headers())
            waiting[connection.sock.fileno()] = connection
            answered.register(connection.sock, POLLIN)
        [(refused, _)] = answered.poll(60_000)
        assert b"1,000 requests wait for it already" in waiting.pop(refused).getresponse().read()
        service.end()
        assert {connection.getresponse().status for connection in waiting.values()} == {503}


def test_a_web_process_that_was_frozen_does_not_trust_its_routes(server, launch):
    old, hasty = launch().ready(url=server.hasty_url), server.processes["hasty"].pid
    with closing(connect(server.hasty_url)) as connection:
        connection.request("GET", f"{old.prefix}/", headers=old.headers())
        connection.getresponse().read()
        freeze(hasty)
        try:
            old.end()
            heir = launch(port=old.configuration["port"]).ready()
            # The other process may have cleared its row away already.
            alive = "SELECT count(*) FROM runs_proxy WHERE seen_at >= now() - interval '10s'"
            wait_until(lambda: server.query(alive) == [(1,)], what="the frozen process to look dead")
            server.query(
                "WITH dead AS (DELETE FROM runs_proxy WHERE seen_at < now() - interval '10s' RETURNING id) "
                "DELETE FROM runs_replicause WHERE proxy_id IN (SELECT id FROM dead)"
            )
            connection.request("GET", f"{old.prefix}/?tag=astray", headers=old.headers())
        finally:
            os.kill(hasty, signal.SIGCONT)
        assert connection.getresponse().status == 404
    assert (heir.seen("astray"), heir.call(url=server.hasty_url).status) == (0, 200)
    uses = "SELECT count(*) FROM runs_replicause JOIN runs_job j ON j.id = job_id WHERE run_id = %s"
    assert server.query(uses, heir.run["id"]) == [(2,)]


def test_a_web_process_leaves_no_rows_and_clears_away_those_of_the_dead(server, service):
    service.ready(url=server.hasty_url)
    assert server.kill("hasty", number=signal.SIGTERM) == [0]
    assert server.query("SELECT count(*) FROM runs_proxy") == [(1,)]

    server.query("INSERT INTO runs_proxy VALUES (gen_random_uuid(), now() - interval '1h')")
    server.start("hasty")
    service.ready(url=server.hasty_url)
    assert server.query("SELECT seen_at > now() - interval '1m' FROM runs_proxy") == [(True,), (True,)]


def test_it_serves_on_without_the_database_and_redis(server, service, postgres):
    service.ready()
    server.redis.stop()
    postgres.query(f"ALTER DATABASE {server.database} ALLOW_CONNECTIONS false")
    try:
        postgres.query(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [server.database]
        )
        unknown = service.call(Authorization="Bearer unknown")
        assert (unknown.status, "database is away" in unknown.message) == (503, True)
        assert fetch(server.url, "/proxy/services/main/unknown/").status == 503

        service.raw("HTTP/1.0 200 OK\r\n\r\n")  # So that the next needs a new connection.
        assert [service.call("/limited", X_Key="alone").status for _ in range(4)] == [200, 200, 200, 429]
    finally:
        postgres.query(f"ALTER DATABASE {server.database} ALLOW_CONNECTIONS true")
        server.redis.start()
    wait_until(lambda: service.call(Authorization="Bearer unknown").status == 403)
