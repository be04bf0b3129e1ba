"""What a look at the host finds, and the verdict on it."""

from __future__ import annotations

from typing import Literal, NamedTuple, Sequence

from .protocol import GpuFacts

_LEAST_FREE_MIB = 64


class Problem(NamedTuple):
    severity: Literal["warning", "failure"]
    text: str  # Holds no reading, or every check would be news.


class GpuSurvey(NamedTuple):
    gpus: list[GpuFacts]
    driver: str | None
    problems: list[Problem]


def disk_problems(free_mib: int) -> list[Problem]:
    if free_mib >= _LEAST_FREE_MIB:
        return []
    return [Problem("failure", f"The disk of the agent's folder has less than {_LEAST_FREE_MIB} MiB free.")]


def decide_health(problems: Sequence[Problem]) -> Literal["healthy", "warning", "failure"]:
    if any(problem.severity == "failure" for problem in problems):
        return "failure"
    return "warning" if problems else "healthy"
