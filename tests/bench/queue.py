"""The scheduler behind a long queue."""

import statistics
import subprocess
import sys
from itertools import pairwise

from tests.bench.console import copy, made_id
from tests.bench.figures import Figure
from tests.support.deployments import Deployment
from tests.support.services import Postgres, Redis
from tests.support.waiting import wait_until

WAITING = 10_000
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
    """On one block, by the jobs' own clocks."""
    times = folder / "times"
    with (
        Postgres(durable=True) as postgres,
        Redis() as redis,
        Deployment.production(folder, postgres, redis, local_blocks=1) as server,
    ):
        api, url = server.api, server.environment["DSTACKD_DATABASE_URL"]
        holder = api.wait(api.submit("sleep infinity"), "running")
        note = f"date +%s.%N >> {times}"
        api.submit(note, "sleep 1", note, name="queued", retry=True)
        run = {"id": made_id("run"), "name": "'wait-' || n", "triggered_at": "now() + n * interval '1 ms'"}
        job = {"id": made_id("job"), "run_id": made_id("run"), "time_limit": "(n % 4 + 1) * interval '1 h'"}
        copies = (
            copy("runs_run", "name = 'queued'", WAITING, **run),
            copy("runs_job", "name = 'queued-0-0'", WAITING, **job),
        )
        for statement in *copies, "VACUUM ANALYZE":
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
