"""Tasks on the local fleet, through the REST API."""

import signal
import statistics
import time

import psutil

from tests.bench.figures import Figure, cpu_percent, drive, resident_mb
from tests.support.deployments import Deployment
from tests.support.services import Postgres, Redis

BLOCKS = 16
BURST = 300


def production(folder):
    with (
        Postgres(durable=True) as postgres,
        Redis() as redis,
        Deployment.production(folder, postgres, redis, local_blocks=BLOCKS) as server,
    ):
        yield from latency(server, running_ms=150, done_ms=300)
        yield from queueing(server)


def embedded(folder):
    with Deployment.embedded(folder, local_blocks=BLOCKS) as server:
        yield from latency(server, running_ms=300, done_ms=600)
        yield from queueing(server)
        yield Figure("ready on an existing data folder, median of 5", restart_seconds(server), "s", at_most=3)
        drive(server, "latency", count=3)
        root = psutil.Process(server.processes["up"].pid)
        processes = [root, *root.children()]
        yield Figure(
            "idle CPU of server and agent, over 60 s", cpu_percent(processes, 60), "% of a core", at_most=2
        )
        yield Figure("idle memory of server and agent", resident_mb(processes), "MB", at_most=200)


def latency(server, *, running_ms=None, done_ms):
    result = drive(server, "latency", count=30)
    yield Figure(
        "submit to running, median of 30", result["to_running_s"]["p50"] * 1000, "ms", at_most=running_ms
    )
    yield Figure("submit to done, median of 30", result["to_done_s"]["p50"] * 1000, "ms", at_most=done_ms)
    result = drive(server, "stop", count=10)
    yield Figure("abort to finished, median of 10", result["to_finished_s"]["p50"] * 1000, "ms")


def queueing(server):
    result = drive(server, "handoff", count=20, hold=3)
    assert result["priority_kept"], result
    yield Figure(
        "a freed block to the next job's start, median of 20",
        result["gap_s"]["p50"] * 1000,
        "ms",
        at_most=150,
    )

    starts = server.folder / "starts"
    result = drive(server, "burst", count=BURST, command=f"echo $DSTACK_RUN_ID >> {starts}")
    ran = starts.read_text().split()
    assert result["done"] == len(ran) == len(set(ran)) == BURST, result
    yield Figure(
        f"{BURST} tasks on {BLOCKS} blocks, each run once", result["jobs_per_s"], "a second", at_least=15
    )


def restart_seconds(server):
    samples = []
    for _ in range(5):
        server.kill(number=signal.SIGTERM)
        began = time.monotonic()
        server.start()
        samples.append(time.monotonic() - began)
    return statistics.median(samples)
