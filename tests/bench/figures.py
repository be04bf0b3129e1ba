import random
import time
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from uuid import uuid4

import psutil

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
        is_low_enough = self.at_most is None or self.value <= self.at_most
        return is_low_enough and (self.at_least is None or self.value >= self.at_least)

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


def driver_options(**options):
    defaults = {"label": "", "timeout": 300, "concurrency": 4, "config": {}, "jitter": 0.3, "command": "true"}
    return Namespace(**defaults | options)


def drive(server, scenario, **options):
    """Run one scenario of the load driver, and return its result if every run did what it should."""
    client = load.Client(server.url, server.api.token)
    result = load.measure(client, driver_options(**options), scenario)
    assert not any(result.get(key) for key in ("error", "timed_out", "failed", "lost")), result
    return result


def milliseconds_until(server, status, command, *, count, **configuration):
    """Submit tasks one at a time, whatever else runs, and summarise how long each took to show `status`."""
    client, samples = load.Client(server.url, server.api.token), []
    for _ in range(count):
        time.sleep(random.uniform(0, 0.3))  # So that samples do not lock onto one of the server's clocks.
        began = time.monotonic()
        run = client.wait(
            client.submit(f"timed-{uuid4().hex[:8]}", [command], **configuration)["id"], [status]
        )
        samples.append((time.monotonic() - began) * 1000)
        assert run["status"] == status, run["latest_job_submission"]
    return load.summary(samples)


def seconds_for(function, *arguments, **options):
    began = time.monotonic()
    function(*arguments, **options)
    return time.monotonic() - began


def processes_of(server):
    return [psutil.Process(process.pid) for process in server.processes.values()]


class CpuMeter:
    """Counts from now, for the processes together, with the children that they have reaped."""

    def __init__(self, processes):
        self._processes = processes
        self._began, self._before = time.monotonic(), self._used()

    def percent(self, *, after):
        """Of one core. Waits until it has counted for `after` seconds."""
        time.sleep(max(0, self._began + after - time.monotonic()))
        return (self._used() - self._before) / (time.monotonic() - self._began) * 100

    def _used(self):
        seconds = 0
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):  # Then its parent has its time.
                seconds += sum(process.cpu_times()[:4])
        return seconds


def cpu_percent(processes, seconds):
    return CpuMeter(processes).percent(after=seconds)


def resident_mb(processes):
    return sum(process.memory_info().rss for process in processes) / 1e6
