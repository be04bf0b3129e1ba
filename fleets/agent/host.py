"""What the host has to offer."""

from __future__ import annotations

import os
import shutil
from pathlib import Path
from typing import Literal

from .addresses import host_addresses
from .docker.engine import engine_answers
from .environment import account_name
from .gpus import survey_gpus
from .health import GpuSurvey, Problem, decide_health, disk_problems
from .procfs import boot_id
from .protocol import HostFacts
from .tools import ToolRunner

_MIB = 1024 * 1024
_ARCHES: dict[str, Literal["x86", "arm"]] = {"x86_64": "x86", "aarch64": "arm"}


def host_facts(runner: ToolRunner, *, last: HostFacts | None) -> HostFacts:
    """Slow if a GPU tool or the container engine is."""
    survey = _survey(runner, last)
    disk_mib = free_disk_mib(runner.state_dir)
    problems = [*survey.problems, *disk_problems(disk_mib)]
    return {
        "cpus": len(os.sched_getaffinity(0)),
        "arch": _ARCHES.get(os.uname().machine),
        "memory_mib": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _MIB,
        "disk_mib": disk_mib,
        "gpus": survey.gpus,
        "gpu_driver": survey.driver,
        "boot_id": boot_id(),
        "addresses": host_addresses(),
        "user": account_name(),
        "runs_containers": engine_answers(),
        "health": decide_health(problems),
        "problems": [problem.text for problem in problems],
    }


def free_disk_mib(folder: Path) -> int:
    return shutil.disk_usage(folder).free // _MIB


def _survey(runner: ToolRunner, last: HostFacts | None) -> GpuSurvey:
    if not last or not last["gpus"]:
        return survey_gpus(runner, known_vendor=None)
    survey = survey_gpus(runner, known_vendor=last["gpus"][0]["vendor"])
    if survey.gpus:
        return survey
    # A tool that lists nothing does not make this a host without GPUs: it makes it a sick one.
    return GpuSurvey(
        last["gpus"],
        last["gpu_driver"],
        survey.problems or [Problem("failure", "No GPU is listed any more.")],
    )
