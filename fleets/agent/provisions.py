"""What a job is given on its host under either runtime."""

from __future__ import annotations

import os
from pathlib import PurePath
from typing import Mapping, Sequence

from .code.delivery import Layout
from .folder import WorkloadFolder
from .protocol import Workload
from .runtime import StartFailed, explaining
from .visits.peers import install_clients


def provide_files(
    workload: Workload, folder: WorkloadFolder, *, seen_as: PurePath, path: str
) -> dict[str, str]:
    """Fill `folder.files`, which the job finds at `seen_as`. Return `PATH` and the other variables.

    Any user may read them, as a container's must. On the host, the folder above keeps others out.
    """
    os.umask(0o022)
    variables = {"PATH": path}
    with explaining("Cannot write the job's files"):
        folder.files.mkdir(exist_ok=True)
        for number, (name, text) in enumerate(workload["files"].items()):
            (folder.files / str(number)).write_text(text, encoding="utf-8")
            variables[name] = str(seen_as / str(number))
        if workload["peers"]:
            variables["PATH"] = f"{install_clients(workload['peers'], folder, seen_as)}:{path}"
    return variables


def container_environment(workload: Workload, image_env: Mapping[str, str], layout: Layout) -> dict[str, str]:
    return {
        "LANG": "C.UTF-8",
        "TERM": "xterm-256color",
        **image_env,
        "HOME": str(layout.home),
        "PAGER": "cat",  # Output goes to a terminal, but nobody is there to turn the page.
        "DSTACK_WORKING_DIR": str(layout.cwd),
        "DSTACK_REPO_DIR": str(layout.repo_dir(workload["code"])),
    }


def cpu_numbers(positions: Sequence[int]) -> list[int]:
    usable = sorted(os.sched_getaffinity(0))
    if not positions or not all(0 <= position < len(usable) for position in positions):
        raise StartFailed(f"Cannot run on the CPUs {positions}: the host has {len(usable)}.")
    return [usable[position] for position in positions]
