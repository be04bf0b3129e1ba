"""The state directory, which all agents of a host share."""

from __future__ import annotations

import re
from pathlib import Path

from .folder import WorkloadFolder

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def is_allocation_id(text: str) -> bool:
    return _UUID.fullmatch(text) is not None


class StateDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.fence = path / "fence"
        self.trash = path / "trash"
        self._workloads = path / "workloads"

    def create(self) -> None:
        for path in (self.path, self._workloads, self.trash):
            path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def allocation_ids(self) -> set[str]:
        return {path.name for path in self._workloads.iterdir() if is_allocation_id(path.name)}

    def folder(self, allocation_id: str) -> WorkloadFolder:
        return WorkloadFolder(self._workloads / allocation_id)
