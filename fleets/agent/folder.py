"""One workload's folder: what its supervisor writes there, and any agent reads."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .protocol import Ending

_RESERVED_BYTES = 4096


class Claim(NamedTuple):
    """A workload with a claim may have run, and so is never started again."""

    boot_id: str
    mark: int  # Carried by each of its processes.
    supervisor_pid: int
    gpus: list[int]
    in_container: bool
    door: str = ""


class Outcome(NamedTuple):
    ending: Ending
    started: bool = False
    exit_status: int | None = None
    message: str = ""


class WorkloadFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.allocation_id = path.name
        self.state_path = path.parent.parent
        self.work = path / "work"
        self.files = path / "files"
        self.code = path / "code"  # Only until the code is in place.
        self.uploads = self.code / "uploads"
        self.output = path / "output"
        self._claim = path / "claim"
        self._pulling = path / "pulling"
        self._ports = path / "ports"
        self._started = path / "started"
        self._ending = path / "ending"
        self._reserve = path / "ending.reserve"

    def create(self) -> None:
        """Make the folder, with room set aside for the ending in case the disk fills."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        self._reserve.write_bytes(b" " * _RESERVED_BYTES)

    def write_claim(self, claim: Claim) -> None:
        self._claim.write_text(json.dumps(claim._asdict()))
        # Only the name has to outlast a power cut, since no process does.
        flush_directory(self.path)
        flush_directory(self.path.parent)

    def is_claimed(self) -> bool:
        return self._claim.exists()

    def read_claim(self) -> Claim | None:
        try:
            # An agent is upgraded under running jobs, whose claims may have only the first two fields.
            older = {"supervisor_pid": 0, "gpus": [], "in_container": False}
            return Claim(**{**older, **json.loads(self._claim.read_bytes())})
        except (FileNotFoundError, ValueError):
            return None

    def record_pull(self) -> None:
        with suppress(OSError):  # On a full disk, the pull's own error says more.
            self._pulling.touch()

    def has_begun_pull(self) -> bool:
        return self._pulling.exists()

    def record_ports(self, ports: dict[str, int]) -> None:
        """Call before the start is recorded, so that whoever sees the start sees them all."""
        self._ports.write_text(json.dumps(ports))

    def read_ports(self) -> dict[str, int]:
        try:
            return dict(json.loads(self._ports.read_bytes()))
        except (FileNotFoundError, ValueError):
            return {}

    def record_start(self) -> None:
        with suppress(OSError):  # On a full disk, the first output or the ending tells instead.
            self._started.touch()

    def has_started(self) -> bool:
        return self._started.exists() or self.output_size() > 0

    def output_size(self) -> int:
        try:
            return self.output.stat().st_size
        except FileNotFoundError:
            return 0

    def read_output(self, offset: int, size: int) -> bytes:
        try:
            with self.output.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except FileNotFoundError:
            return b""

    def write_outcome(self, outcome: Outcome) -> None:
        self._reserve.touch()  # The job can reach this folder, and may have tidied it.
        with self._reserve.open("r+b") as file:  # Truncating would give the reserved room away.
            file.write(json.dumps(outcome._asdict()).encode())
        self._reserve.rename(self._ending)

    def read_outcome(self) -> Outcome | None:
        try:
            return Outcome(**json.loads(self._ending.read_bytes()))
        except (FileNotFoundError, ValueError):  # A power cut can leave the name without the text.
            return None


def flush_directory(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
