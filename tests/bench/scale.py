"""A large, busy estate on simulated hosts, through the REST API."""

import time
from dataclasses import dataclass

import psutil

from tests.bench import load
from tests.bench.crowd import ENDLESS, Crowd
from tests.bench.figures import CpuMeter, Figure, milliseconds_until, processes_of, resident_mb, seconds_for
from tests.bench.ssh_hosts import seconds_to_idle
from tests.standins.simulated_hosts import LINE_SECONDS, simulated_hosts
from tests.support.deployments import Deployment
from tests.support.fleets import SMALL, SshFleet
from tests.support.keys import Key
from tests.support.services import Postgres, Redis

BLOCKS = 10
TIMED = 40
SAMPLE_SECONDS = 10  # The server's default.
STEADY_SECONDS = 20
CHURN_SECONDS = 2


@dataclass(frozen=True)
class Size:
    instances: int
    watched_minutes: int

    @property
    def running(self):
        return self.instances * BLOCKS

    @property
    def waiting(self):
        return self.instances * 50

    @property
    def finished(self):
        return self.instances * 1000


def tenth(folder):
    return measure(folder, Size(100, watched_minutes=0))


def full(folder, *, minutes):
    return measure(folder, Size(1000, watched_minutes=minutes))


def measure(folder, size):
    """The fleet `rack` is full, and the queue waits for it. The timed tasks go to one more host."""
    with (
        simulated_hosts(size.instances + 1, Key(folder / "key")) as (spare_host, *hosts),
        Postgres(durable=True) as postgres,
        Redis() as redis,
        Deployment.production(folder, postgres, redis, local_blocks=0) as server,
    ):
        rack, spare = SshFleet(server.api), SshFleet(server.api, "spare")
        crowd = Crowd(server, postgres, rack)
        seconds_to_idle(spare, [spare_host], blocks=64)
        Crowd(server, postgres, spare).add_finished(size.finished)
        seconds = seconds_to_idle(rack, hosts, blocks=BLOCKS)
        yield Figure(f"apply to idle, {size.instances:,} hosts", seconds, "s")
        seconds = seconds_for(crowd.add_running, size.running)
        yield Figure(f"{size.running:,} tasks submitted at once, until all run", seconds, "s")
        crowd.add_waiting(size.waiting, ENDLESS)

        yield from steady_load(server, crowd, size, [postgres, redis])
        yield from latency(server, "two workers")
        yield from memory(server, crowd, size.watched_minutes)
        seconds = restart(server, crowd, spare)
        yield Figure("a kill of every process, until back at work", seconds, "s", at_most=60)
        server.commands |= {"worker-3": ["worker"], "worker-4": ["worker"]}
        server.start("worker-3", "worker-4")
        await_even_leases(crowd, links=4)
        yield from latency(server, "four workers")
        assert crowd.count("runs_run WHERE finished_at IS NULL AND status = 'running'") == size.running
        assert "Traceback" not in server.log(), server.log()


def steady_load(server, crowd, size, services):
    """The rates show that the CPU figures are of a server that keeps up."""
    roots = [psutil.Process(service.process.pid) for service in services]
    stores = CpuMeter([process for root in roots for process in (root, *root.children())])
    own = CpuMeter(processes_of(server))
    tables = {
        "samples stored": ("fleets_usagesample", SAMPLE_SECONDS),
        "lines of output stored": ("fleets_outputchunk", LINE_SECONDS),
    }

    def last_id(table):
        return crowd.query(f"SELECT coalesce(max(id), 0) FROM {table}")[0][0]

    began, before = time.monotonic(), {table: last_id(table) for table, _ in tables.values()}
    percent = own.percent(after=STEADY_SECONDS)
    yield Figure(f"CPU of web, beat and two workers, over {STEADY_SECONDS} s", percent, "% of a core")
    yield Figure("CPU of PostgreSQL and Redis", stores.percent(after=STEADY_SECONDS), "% of a core")
    for name, (table, interval) in tables.items():
        rate = crowd.count(f"{table} WHERE id > {before[table]}") / (time.monotonic() - began)
        yield Figure(name, rate, "a second", at_least=size.running / interval * 0.9)


def latency(server, label):
    took = milliseconds_until(server, "running", ENDLESS, count=TIMED, fleets=["spare"], resources=SMALL)
    yield Figure(f"submit to running, {label}: median of {TIMED}", took["p50"], "ms")
    yield Figure(f"submit to running, {label}: p95", took["p95"], "ms", at_most=1000)
    timed = server.api.post("/api/runs/list", {"only_active": True, "limit": TIMED})
    server.api.stop(*timed, abort=True)
    for run in timed:
        server.api.wait(run)


def memory(server, crowd, minutes):
    """Meanwhile jobs of the full fleet are aborted, and the queue takes their blocks."""
    readings, names = [], (f"load-{number}" for number in range(10_000))
    for _ in range(minutes):
        minute_ends_at = time.monotonic() + 60
        while time.monotonic() < minute_ends_at:
            server.api.post("runs/stop", {"runs_names": [next(names)], "abort": True})
            time.sleep(CHURN_SECONDS)
        readings.append(resident_mb(processes_of(server)))
    most = max([resident_mb(processes_of(server)), *readings])
    yield Figure("memory of web, beat and two workers", most, "MB", at_most=3000)
    if third := minutes // 3:
        earlier, later = max(readings[:third]), max(readings[-third:])
        name = f"its growth, from the first {third} min of {minutes} to the last"
        yield Figure(name, (later / earlier - 1) * 100, "%", at_most=5)


def restart(server, crowd, spare):
    """Until every host has been heard again, and a new task runs."""
    server.kill()
    began, [(killed_at,)] = time.monotonic(), crowd.query("SELECT now()")
    server.start()
    run = server.api.wait(spare.submit(ENDLESS), "running", timeout=300)
    assert run["status"] == "running"
    unheard = f"fleets_instance WHERE told_at < '{killed_at}'"
    assert any(not crowd.count(unheard) for _ in load.ticks(300, shortest=0.5))
    took = time.monotonic() - began
    server.api.stop(run, abort=True)
    return took


def await_even_leases(crowd, *, links):
    def are_even():
        shares = [count for (count,) in crowd.query("SELECT count(*) FROM fleets_instance GROUP BY link_id")]
        return len(shares) == links and max(shares) - min(shares) <= links

    assert any(are_even() for _ in load.ticks(300, shortest=1))
    time.sleep(STEADY_SECONDS)  # For the hosts that have changed hands to be connected again.
