"""dstack 0.22.5, then dstackd, each on PostgreSQL with one SSH host."""

import json
import math
import subprocess
import sys
from dataclasses import asdict, dataclass

from tests.bench.figures import Figure
from tests.bench.peer.scenarios import BLOCKS, measure
from tests.support.clients import REPOSITORY
from tests.support.deployments import Deployment
from tests.support.fleets import SshFleet
from tests.support.lab import Lab
from tests.support.services import Postgres, Redis

RATE = "a second"
JOBS_A_SECOND = 25


@dataclass(frozen=True)
class Comparison:
    name: str
    unit: str
    theirs: float
    ours: float
    at_least: float | None = None  # Times better.
    more_is_better: bool = False

    @property
    def ratio(self):
        more, less = (self.ours, self.theirs) if self.more_is_better else (self.theirs, self.ours)
        return more / less if less else math.inf

    @property
    def is_met(self):
        return self.ratio >= (self.at_least or 0)

    def __str__(self):
        verdict = f"target >= {self.at_least}: {'met' if self.is_met else 'MISSED'}" if self.at_least else ""
        figures = f"dstack {self.theirs:>9.2f}  dstackd {self.ours:>7.2f} {self.unit:<12}"
        return f"  {self.name:<52}{figures}{self.ratio:>7.1f} times better  {verdict}"


def peer(folder, *, sizes):
    theirs, ours = measure_dstack(folder / "dstack", sizes), measure_dstackd(folder / "dstackd", sizes)

    def compare(key, name, unit, at_least=None, **options):
        return Comparison(name, unit, theirs[key], ours[key], at_least, **options)

    yield compare("running", f"submit to running, median of {sizes.samples}", "ms", 5)
    yield compare("done", f"submit to done, median of {sizes.samples}", "ms", 100)
    yield compare("abort", f"abort to finished, median of {sizes.samples}", "ms", 50)
    yield compare("handoff", f"a freed block to the next job's start, median of {sizes.handoffs}", "ms", 100)
    yield from compare_bursts(theirs["burst"], ours["burst"])
    for key, name in (("get", "get a run"), ("list_100", "list 100 runs"), ("get_plan", "plan a run")):
        yield compare(key, name, RATE, 3, more_is_better=True)
    yield compare("cpu", f"idle CPU of the server, over {sizes.idle_seconds} s", "% of a core", 2)
    yield compare("cpu_with_services", "the same with PostgreSQL and Redis", "% of a core")
    yield compare("transactions", "idle database transactions", RATE, 2)


def compare_bursts(theirs, ours):
    """A burst that is cut short has jobs under way. dstack's count as done, and dstackd's do not."""
    assert ours["failed"] == ours["lost"] == ours["submit"]["errors"] == 0, ours
    rate = (theirs["done"] + BLOCKS * theirs["timed_out"]) / theirs["elapsed_s"]
    name = f"a burst of {ours['tasks']} tasks"
    yield Comparison(name, RATE, rate, ours["jobs_per_s"], 50, more_is_better=True)
    yield Figure(f"{name}, dstackd alone", ours["jobs_per_s"], RATE, at_least=JOBS_A_SECOND)
    for server, burst in (("dstack", theirs), ("dstackd", ours)):
        how = "cut short" if burst["timed_out"] else "ended"
        counts = f"{burst['submit']['ms']['n']} accepted, {burst['failed']} failed"
        yield Figure(f"{server}: {how} at {burst['elapsed_s']:.0f} s, {counts}", burst["done"], "done")


def measure_dstack(folder, sizes):
    folder.mkdir()
    module = [sys.executable, "-m", "tests.bench.peer.dstack_server", folder, json.dumps(asdict(sizes))]
    return json.loads(subprocess.check_output([REPOSITORY / "scripts/in-namespace", *module], cwd=REPOSITORY))


def measure_dstackd(folder, sizes):
    folder.mkdir()
    with (
        Lab() as lab,
        Postgres(durable=True) as postgres,
        Redis() as redis,
        Deployment.production(folder, postgres, redis, local_blocks=None) as server,
    ):
        SshFleet(server.api).start(lab.host(), blocks=BLOCKS)
        results = measure(server, [postgres, redis], sizes)
        assert "Traceback" not in server.log(), server.log()
        return results
