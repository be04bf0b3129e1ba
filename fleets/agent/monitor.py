"""Tells the link what the workloads use and when the host changes, without ever waiting to find out."""

from __future__ import annotations

from pathlib import Path
from typing import Container, Dict

from .connection import Connection
from .health import disk_problems
from .host import free_disk_mib, host_facts
from .metrics import Reading, take_readings, to_sample
from .polling import NEVER, deadline_in, is_due
from .probe import Probe
from .protocol import HostFacts
from .reconciler import Reconciler
from .tools import ToolRunner

_SAMPLES_PER_CHECK = 6
_FULL_DISK_LOOK_SECONDS = 1
# The driver may take a second to wake each card, but the link must hear Hello before it hangs up.
_MOST_PATIENCE_SECONDS = 15
_LEAST_PATIENCE_SECONDS = 5


class Monitor:
    def __init__(self, state_dir: Path, connection: Connection, reconciler: Reconciler) -> None:
        self._connection = connection
        self._reconciler = reconciler
        self._runner = ToolRunner(state_dir, _MOST_PATIENCE_SECONDS)
        self.facts = host_facts(self._runner, last=None)  # As last told.
        self._sample_seconds = NEVER
        self._sample_at = self._check_at = NEVER
        self._look_at = 0.0
        self._readings: dict[str, Reading] = {}
        self._sampler = Probe[Dict[str, Reading]]()
        self._checker = Probe[HostFacts]()

    @property
    def due_at(self) -> float:
        return min(self._sample_at, self._check_at, self._look_at if self._awaits_room else NEVER)

    @property
    def _awaits_room(self) -> bool:
        return self._check_at != NEVER and bool(disk_problems(self.facts["disk_mib"]))

    def fds(self) -> list[int]:
        return [fd for fd in (self._sampler.fd, self._checker.fd) if fd is not None]

    def set_pace(self, sample_seconds: float) -> None:
        if sample_seconds == self._sample_seconds:  # Or frequent syncs would put everything off for ever.
            return
        self._sample_seconds = sample_seconds
        check_seconds = sample_seconds * _SAMPLES_PER_CHECK
        self._sample_at, self._check_at = NEVER, deadline_in(check_seconds)
        patience = min(max(check_seconds, _LEAST_PATIENCE_SECONDS), _MOST_PATIENCE_SECONDS)
        self._runner = self._runner._replace(patience_seconds=patience)

    def take_turn(self, ready: Container[int]) -> None:
        if (readings := self._sampler.collect(ready)) is not None:
            self._tell_samples(readings)
        if facts := self._checker.collect(ready):
            self._tell_changes(facts)
        if self._sample_at == NEVER or is_due(self._sample_at):
            self._sample()
        if is_due(self._check_at) or self._has_room_again():
            self._check_at = deadline_in(self._sample_seconds * _SAMPLES_PER_CHECK)
            self._checker.ask(lambda: host_facts(self._runner, last=self.facts))

    def _has_room_again(self) -> bool:
        """The host gets no jobs until a check has passed, so that does not wait for its usual turn."""
        if not (self._awaits_room and is_due(self._look_at)):
            return False
        self._look_at = deadline_in(_FULL_DISK_LOOK_SECONDS)
        return not disk_problems(free_disk_mib(self._runner.state_dir))

    def _sample(self) -> None:
        """The clock runs only while a workload does, so that an idle agent does not wake."""
        folders = self._reconciler.running_folders()
        # Samples would pile up for a link that reads nothing.
        if folders and is_due(self._sample_at) and not self._connection.is_congested:
            vendor = next((gpu["vendor"] for gpu in self.facts["gpus"]), None)
            self._sampler.ask(lambda: take_readings(folders, self._runner, vendor))
        self._sample_at = deadline_in(self._sample_seconds) if folders else NEVER

    def _tell_samples(self, readings: dict[str, Reading]) -> None:
        running = {folder.allocation_id for folder in self._reconciler.running_folders()}
        previous = self._readings
        samples = [to_sample(key, readings[key], previous.get(key)) for key in readings if key in running]
        self._readings = {key: each for key, each in {**previous, **readings}.items() if key in running}
        if samples:
            self._connection.send({"type": "samples", "samples": samples})

    def _tell_changes(self, facts: HostFacts) -> None:
        if _news(facts) != _news(self.facts):
            self.facts = facts
            self._connection.send({"type": "changed", "host": facts})


def _news(facts: HostFacts) -> object:
    return facts["gpus"], facts["gpu_driver"], facts["health"], facts["problems"], facts["runs_containers"]
