"""A large, busy fleet on simulated hosts, through the REST API."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.bench import load
from tests.bench.figures import CpuMeter, Figure, milliseconds_until, processes_of, resident_mb
from tests.bench.ssh_hosts import seconds_to_idle
from tests.standins.simulated_hosts import LINE_SECONDS, simulated_hosts
from tests.support.deployments import Deployment
from tests.support.fleets import SshFleet
from tests.support.keys import Key
from tests.support.services import Postgres, Redis

INSTANCES = 100
JOBS = 1000
TIMED = 40
BLOCKS = JOBS // INSTANCES + 1  # The timed jobs need room too.
SAMPLE_SECONDS = 10  # The server's default.
STEADY_SECONDS = 20
COMMAND = "sleep infinity"


def scale(folder):
    with (
        simulated_hosts(INSTANCES, Key(folder / "key")) as hosts,
        Postgres(durable=True) as postgres,
        Redis() as redis,
        Deployment.production(folder, postgres, redis, local_blocks=0) as server,
    ):
        seconds = seconds_to_idle(SshFleet(server.api), hosts, blocks=BLOCKS)
        yield Figure(f"apply to idle, {INSTANCES} simulated hosts", seconds, "s")

        def count(rows):
            url = server.environment["DSTACKD_DATABASE_URL"]
            return postgres.query(f"SELECT count(*) FROM {rows}", url=url)[0][0]

        yield Figure(f"{JOBS} tasks submitted at once, until all run", seconds_to_fill(server, count), "s")
        yield from steady_load(server, count, [postgres, redis])
        took = milliseconds_until(server, "running", COMMAND, count=TIMED)
        yield Figure(f"submit to running, median of {TIMED}", took["p50"], "ms", at_most=1000)
        yield Figure(f"submit to running, p95 of {TIMED}", took["p95"], "ms")
        yield Figure("memory of web, beat and two workers", resident_mb(processes_of(server)), "MB")
        assert count("runs_run WHERE status = 'running'") == JOBS + TIMED
        assert "Traceback" not in server.log(), server.log()


def seconds_to_fill(server, count):
    client, began = load.Client(server.url, server.api.token), time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: client.submit(f"load-{number}", [COMMAND]), range(JOBS)))
    assert any(count("runs_run WHERE status = 'running'") == JOBS for _ in load.ticks(120, shortest=0.2))
    return time.monotonic() - began


def steady_load(server, count, services):
    """The rates show that the CPU figures are of a server that keeps up."""
    roots = [psutil.Process(service.process.pid) for service in services]
    stores = CpuMeter([process for root in roots for process in (root, *root.children())])
    own = CpuMeter(processes_of(server))
    tables = {
        "samples stored": ("fleets_usagesample", SAMPLE_SECONDS),
        "lines of output stored": ("fleets_outputchunk", LINE_SECONDS),
    }
    began, before = time.monotonic(), {table: count(table) for table, _ in tables.values()}
    yield Figure(
        f"CPU of web, beat and two workers, over {STEADY_SECONDS} s",
        own.percent(after=STEADY_SECONDS),
        "% of a core",
    )
    yield Figure("CPU of PostgreSQL and Redis", stores.percent(after=STEADY_SECONDS), "% of a core")
    for name, (table, interval) in tables.items():
        rate = (count(table) - before[table]) / (time.monotonic() - began)
        yield Figure(name, rate, "a second", at_least=JOBS / interval * 0.9)
