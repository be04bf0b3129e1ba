"""What a run that waits for others should do."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from dstackd.core.text import quoted
from runs.statuses import RunStatus

_BAD_ENDS: dict[str, str] = {RunStatus.FAILED: "has failed", RunStatus.TERMINATED: "was stopped"}


class HeldFor(StrEnum):
    """Why a run has no jobs yet. A run that needs both waits for them in this order."""

    RUNS = "runs"
    TURN = "turn"  # In its parameter sweep.


class Step(Enum):
    GO = auto()
    WAIT = auto()
    FAIL = auto()


@dataclass(frozen=True)
class Readiness:
    step: Step
    why: str = ""


def decide_readiness(needed: Mapping[str, str]) -> Readiness:
    """`needed` has the status of each run that it waits for, by name."""
    for name, status in needed.items():
        if status in _BAD_ENDS:
            return Readiness(Step.FAIL, f"Run '{name}', which it waited for, {_BAD_ENDS[status]}")
    if not (left := [name for name, status in needed.items() if status != RunStatus.DONE]):
        return Readiness(Step.GO)
    subject = f"Run {quoted(left)} is" if len(left) == 1 else f"Runs {quoted(left)} are"
    return Readiness(Step.WAIT, f"{subject} not done yet")
