"""Real OpenSSH hosts with real agents, through the REST API."""

import base64
import hashlib
import re
import statistics
import time
from pathlib import Path

from tests.bench.figures import CpuMeter, Figure, milliseconds_until, processes_of, resident_mb
from tests.support.api import latest
from tests.support.deployments import Deployment
from tests.support.fleets import SMALL, SshFleet
from tests.support.lab import Lab
from tests.support.services import Postgres, Redis
from tests.support.waiting import wait_until

NEW_HOSTS = 5
RACK = 50
HUNG = 10
LOG_MB = 200
IDLE_SECONDS = 60  # Long enough for one check of the host's health.


def ssh(folder):
    with (
        Lab() as lab,
        Postgres(durable=True) as postgres,
        Redis() as redis,
        Deployment.production(folder, postgres, redis, local_blocks=0, log_quota_mib=2 * LOG_MB) as server,
    ):
        hosts = lab.hosts(NEW_HOSTS)
        fleets = [SshFleet(server.api, f"single-{number}") for number in range(NEW_HOSTS)]
        samples = [seconds_to_idle(fleet, [host]) * 1000 for fleet, host in zip(fleets, hosts, strict=True)]
        yield Figure(f"apply to idle, median of {NEW_HOSTS} new hosts", statistics.median(samples), "ms")
        yield Figure(f"apply to idle, slowest of {NEW_HOSTS} new hosts", max(samples), "ms", at_most=2000)

        # This one idles while the others are measured.
        fleets[1].run("true")
        agent = hosts[1].processes()
        idling = CpuMeter(agent)

        yield from latency(server, fleets[0], "submit to done")
        yield from long_log(server, fleets[0], hosts[0])
        rack, rack_hosts = SshFleet(server.api), lab.hosts(RACK)
        yield Figure(f"apply to idle, {RACK} hosts", seconds_to_idle(rack, rack_hosts), "s", at_most=20)
        stuck = hang(rack, rack_hosts[:HUNG])
        yield from latency(server, fleets[0], f"submit to done beside {HUNG} hung hosts")
        assert {server.api.get(run)["status"] for run in stuck} == {"provisioning"}

        percent = idling.percent(after=IDLE_SECONDS)
        assert any(process.is_running() for process in agent), "the idle agent was replaced"
        yield Figure(
            f"CPU of an idle agent, over {IDLE_SECONDS} s or more", percent, "% of a core", at_most=0.5
        )
        yield Figure("memory of an idle agent", resident_mb(hosts[1].processes()), "MB", at_most=30)
        assert "Traceback" not in server.log(), server.log()


def seconds_to_idle(fleet, hosts, **fields):
    began = time.monotonic()
    fleet.apply(*hosts, **fields)
    # A large fleet is slow to show, so asking often would slow its set-up.
    pause = len(hosts) / 200

    def are_idle():
        time.sleep(pause)
        return [row["status"] for row in fleet.instances()] == ["idle"] * len(hosts)

    wait_until(are_idle, timeout=120, what=f"{len(hosts)} idle hosts")
    return time.monotonic() - began


def latency(server, fleet, name):
    took = milliseconds_until(server, "done", "true", count=30, fleets=[fleet.name], resources=SMALL)
    yield Figure(f"{name}, median of 30", took["p50"], "ms", at_most=400)


def hang(fleet, hosts):
    """Freeze the fleet's first hosts, and return a run stuck on each. Half hang in a new SSH handshake."""
    for host in hosts:
        host.freeze()
    runs = [fleet.submit("true", instances=[f"{fleet.name}-{number}"]) for number in range(len(hosts))]
    for run in runs:
        assert fleet.api.wait(run, "provisioning")["status"] == "provisioning"
    for host in hosts[::2]:
        host.drop_connections()
    return runs


def long_log(server, fleet, host):
    size, copy = LOG_MB * 10**6, host.tmp / "printed"
    peaks = [PeakMemory(process) for process in processes_of(server)]
    began = time.monotonic()
    run = fleet.submit(f"base64 /dev/urandom | head -c {size} | tee {host.machine.inside(copy)}")
    run = server.api.wait(run, timeout=300)
    assert run["status"] == "done", latest(run)
    yield Figure(f"a log of {LOG_MB} MB, submit to done", time.monotonic() - began, "s")
    yield Figure("most memory that storing it adds to a process", most_added(peaks), "MB", at_most=50)

    began, digest, read = time.monotonic(), hashlib.sha256(), 0
    for piece in log_pieces(server.api, run):
        digest.update(piece)
        read += len(piece)
    yield Figure("reading it back", time.monotonic() - began, "s")
    with copy.open("rb") as printed:
        assert (read, digest.digest()) == (size, hashlib.file_digest(printed, "sha256").digest())
    yield Figure("most memory that storing and reading it add", most_added(peaks), "MB", at_most=50)


def log_pieces(api, run):
    request = {"run_name": run["run_spec"]["run_name"], "job_submission_id": latest(run)["id"], "limit": 1000}
    while True:
        page = api.post("logs/poll", request)
        yield from (base64.b64decode(event["message"]) for event in page["logs"])
        if page["next_token"] is None:
            return
        request["next_token"] = page["next_token"]


def most_added(peaks):
    return max(peak.added_mb() for peak in peaks)


class PeakMemory:
    """From the kernel's high-water mark, as sampling would miss a short peak."""

    def __init__(self, process):
        self._folder = Path(f"/proc/{process.pid}")
        (self._folder / "clear_refs").write_text("5")  # Lowers the mark to the present size.
        self._before = self._mb("VmRSS")

    def added_mb(self):
        return self._mb("VmHWM") - self._before

    def _mb(self, name):
        return int(re.search(rf"{name}:\s+(\d+) kB", (self._folder / "status").read_text())[1]) * 1024 / 1e6
