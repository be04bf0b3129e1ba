"""What both servers are put through. They get the same requests, in the same order."""

import sys
import time
from dataclasses import dataclass, field, fields

import psutil

from tests.bench import load
from tests.bench.figures import CpuMeter, drive, driver_options

BLOCKS = 16
PATIENCE_SECONDS = 3600
SETTLING_SECONDS = 15  # PostgreSQL counts a connection's transactions up to 10 s late.


def _size(default, meaning):
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class Sizes:
    samples: int = _size(5, "submits, and aborts, that are timed")
    handoffs: int = _size(2, "freed blocks that are timed, up to 100")
    tasks: int = _size(1000, "tasks in the burst")
    window: int = _size(120, "seconds after which the burst is cut short")
    stored: int = _size(200, "runs in the project while requests are counted")
    request_seconds: int = _size(8, "for each of get, list and plan")
    idle_seconds: int = _size(60, "for idle CPU and transactions")

    @classmethod
    def add_options(cls, parser):
        for size in fields(cls):
            text = f"{size.metadata['help']} (%(default)s)"
            flag = f"--{size.name.replace('_', '-')}"
            parser.add_argument(flag, type=load.positive, default=size.default, metavar="N", help=text)

    @classmethod
    def chosen_in(cls, options):
        return cls(**{size.name: getattr(options, size.name) for size in fields(cls)})


def measure(server, services, sizes):
    """Return plain values. `services` are its PostgreSQL and whatever else it needs, in that order."""
    results = {}
    for step in (_latencies, _idle, _handoff, _requests, _burst):  # The burst leaves its runs behind.
        began = time.monotonic()
        results |= (found := step(server, services, sizes))
        print(f"    {time.monotonic() - began:.0f} s: {found}", file=sys.stderr, flush=True)
    return results


def _latencies(server, _, sizes):
    options = {"count": sizes.samples, "jitter": 3, "timeout": PATIENCE_SECONDS}
    submits, aborts = drive(server, "latency", **options), drive(server, "stop", **options)
    return {
        "running": submits["to_running_s"]["p50"] * 1000,
        "done": submits["to_done_s"]["p50"] * 1000,
        "abort": aborts["to_finished_s"]["p50"] * 1000,
    }


def _idle(server, services, sizes):
    time.sleep(SETTLING_SECONDS)
    own = _with_descendants(server.processes.values())
    meters = CpuMeter(own), CpuMeter(own + _with_descendants(each.process for each in services))
    began, before = time.monotonic(), _count_transactions(services[0])
    cpu, cpu_with_services = (meter.percent(after=sizes.idle_seconds) for meter in meters)
    transactions = (_count_transactions(services[0]) - before) / (time.monotonic() - began)
    return {"cpu": cpu, "cpu_with_services": cpu_with_services, "transactions": transactions}


def _with_descendants(processes):
    parents = [psutil.Process(process.pid) for process in processes]
    return [member for parent in parents for member in (parent, *parent.children(recursive=True))]


def _count_transactions(postgres):
    """In the server's database. This query runs in another."""
    total = "SELECT sum(xact_commit + xact_rollback) FROM pg_stat_database WHERE datname LIKE 'server%'"
    return int(postgres.query(total)[0][0])


def _handoff(server, _, sizes):
    result = drive(server, "handoff", count=sizes.handoffs, hold=5, timeout=PATIENCE_SECONDS)
    assert result["gap_s"]["n"] == result["queued"], result
    return {"handoff": result["gap_s"]["p50"] * 1000}


def _requests(server, _, sizes):
    names = ("get", "list_100", "get_plan")
    seconds = sizes.request_seconds
    options = {"stored": sizes.stored, "seconds": seconds, "count": 2000 * seconds, "requests": names}
    result = drive(server, "api", timeout=PATIENCE_SECONDS, **options)
    assert not any(result[name]["errors"] for name in names), result
    return {name: result[name]["per_s"] for name in names}


def _burst(server, _, sizes):
    client = load.Client(server.url, server.api.token)
    result = load.burst(load.Trial(client, driver_options(count=sizes.tasks, timeout=sizes.window), "burst"))
    return {"burst": result}
