"""The scheduler behind a long queue."""

import statistics
import subprocess
import sys
from itertools import pairwise

from tests.bench.crowd import ENDLESS, Crowd
from tests.bench.figures import Figure
from tests.bench.ssh_hosts import seconds_to_idle
from tests.standins.simulated_hosts import simulated_hosts
from tests.support.deployments import Deployment
from tests.support.fleets import SshFleet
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
        api, fleet, real = server.api, SshFleet(server.api), lab.host()
        crowd, times = Crowd(server, postgres, fleet), real.tmp / "times"
        seconds_to_idle(fleet, [real.entry(), *(host | {"blocks": 2} for host in hosts)])
        holder = api.wait(fleet.submit(ENDLESS, instances=["rack-0"]), "running")
        crowd.add_running(2 * len(hosts))
        note = f"date +%s.%N >> {real.machine.inside(times)}"
        crowd.add_waiting(WAITING, note, "sleep 1", note)
        api.stop(holder, abort=True)
        wait_until(
            lambda: times.exists() and len(times.read_text().split()) > 2 * HANDOFFS,
            timeout=300,
            what="the starts",
        )
        assert "Traceback" not in server.log(), server.log()
        moments = list(map(float, times.read_text().split()))
    return statistics.median(start - end for end, start in list(pairwise(moments))[1::2]) * 1000
