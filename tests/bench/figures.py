import time
from argparse import Namespace
from dataclasses import dataclass

from tests.bench import load


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    at_most: float | None = None
    at_least: float | None = None

    @property
    def is_met(self):
        return (self.at_most is None or self.value <= self.at_most) and self.value >= (self.at_least or 0)

    def __str__(self):
        target = (
            f"<= {self.at_most}"
            if self.at_most is not None
            else f">= {self.at_least}"
            if self.at_least
            else ""
        )
        verdict = f"target {target}: {'met' if self.is_met else 'MISSED'}" if target else ""
        return f"  {self.name:<52}{self.value:>9.1f} {self.unit:<12}{verdict}"


def drive(server, scenario, **options):
    """Run one scenario of the load driver, and return its result if every run did what it should."""
    defaults = {"label": "", "timeout": 300, "concurrency": 4, "config": {}, "jitter": 0.3, "command": "true"}
    client = load.Client(server.url, server.api.token)
    result = load.measure(client, Namespace(**defaults | options), scenario)
    assert not any(result.get(key) for key in ("error", "timed_out", "failed", "lost")), result
    return result


def cpu_percent(processes, seconds):
    """Of one core, for all of the processes together."""

    def used():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds * 100


def resident_mb(processes):
    return sum(process.memory_info().rss for process in processes) / 1e6
