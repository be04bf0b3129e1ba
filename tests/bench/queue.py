"""The scheduler behind a long queue."""

import statistics
import subprocess
import sys
from itertools import pairwise

from tests.bench import load
from tests.bench.console import copy, made_id
from tests.bench.figures import Figure
from tests.bench.ssh_hosts import seconds_to_idle
from tests.standins.simulated_hosts import simulated_hosts
from tests.support.api import task
from tests.support.deployments import Deployment
from tests.support.fleets import SMALL, SshFleet
from tests.support.lab import Lab
from tests.support.services import Postgres, Redis
from tests.support.waiting import wait_until

WAITING = 10_000
INSTANCES = 1000
HANDOFFS = 20


def queue(folder):
    usual, tenfold = pass_ms(WAITING), pass_ms(10 * WAITING)
    yield Figure(f"a pass over {WAITING:,} jobs and 1,000 instances", usual, "ms", at_most=200)
    yield Figure("ten times the jobs", tenfold / usual, "times that", at_most=12)
    yield Figure(
        f"a freed block to the next start, median of {HANDOFFS}", handoff_ms(folder), "ms", at_most=500
    )


def pass_ms(jobs):
    return float(subprocess.check_output([sys.executable, "-m", "tests.bench.passes", str(jobs)]))


def handoff_ms(folder):
    """On a real host of one block, by the jobs' own clocks. All other hosts are simulated, and full."""
    with (
        Lab() as lab,
        simulated_hosts(INSTANCES - 1, lab.key) as hosts,
        Postgres(durable=True) as postgres,
        Redis() as redis,
        Deployment.production(folder, postgres, redis, local_blocks=0) as server,
    ):
        api, url, real = server.api, server.environment["DSTACKD_DATABASE_URL"], lab.host()
        fleet, times = SshFleet(api), real.home / "times"
        seconds_to_idle(fleet, [real.entry(), *(host | {"blocks": 2} for host in hosts)])
        holder = api.wait(fleet.submit("sleep infinity", instances=["rack-0"]), "running")
        fill(server, postgres, 2 * len(hosts), resources=SMALL)
        note = f"date +%s.%N >> ~{real.user}/times"
        fleet.submit(note, "sleep 1", note, name="queued", retry=True)
        for statement in *copies_of_queued(WAITING), "VACUUM ANALYZE":
            postgres.query(statement, url=url)
        api.stop(holder, abort=True)
        wait_until(
            lambda: times.exists() and len(times.read_text().split()) > 2 * HANDOFFS,
            timeout=300,
            what="the starts",
        )
        assert "Traceback" not in server.log(), server.log()
        moments = list(map(float, times.read_text().split()))
    return statistics.median(start - end for end, start in list(pairwise(moments))[1::2]) * 1000


def fill(server, postgres, count, **fields):
    """Start that many endless tasks, each with a time limit."""
    spec = task("sleep infinity", max_duration="30d", **fields)
    server.api.post("parameter_sweeps/submit", {"name": "load", "run_spec": spec, "envs": [{}] * count})
    running = "SELECT count(*) FROM runs_run WHERE status = 'running' AND parameter_sweep_id IS NOT NULL"
    url = server.environment["DSTACKD_DATABASE_URL"]
    assert any(postgres.query(running, url=url) == [(count,)] for _ in load.ticks(1200, shortest=1))


def copies_of_queued(count):
    run = {"id": made_id("run"), "name": "'wait-' || n", "triggered_at": "now() + n * interval '1 ms'"}
    job = {"id": made_id("job"), "run_id": made_id("run"), "turn": "(found.old).turn + n"}
    job |= {"time_limit": "(n % 4 + 1) * interval '1 h'", "lane": "n % 4"}
    yield copy("runs_run", "name = 'queued'", count, **run)
    yield copy("runs_job", "name = 'queued-0-0'", count, **job)
