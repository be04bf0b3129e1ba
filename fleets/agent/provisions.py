"""What a job is given on its host under either runtime."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Mapping, Sequence

from .runtime import StartFailed, explaining


def write_files(texts: Mapping[str, str], directory: Path) -> dict[str, Path]:
    """Any user may read them, as a container's must. On the host, the folder above keeps others out."""
    os.umask(0o022)
    paths = {name: directory / str(number) for number, name in enumerate(texts)}
    with explaining("Cannot write the job's files"):
        for name, path in paths.items():
            directory.mkdir(exist_ok=True)
            path.write_text(texts[name], encoding="utf-8")
    return paths


def cpu_numbers(positions: Sequence[int]) -> list[int]:
    usable = sorted(os.sched_getaffinity(0))
    if not positions or not all(0 <= position < len(usable) for position in positions):
        raise StartFailed(f"Cannot run on the CPUs {positions}: the host has {len(usable)}.")
    return [usable[position] for position in positions]
