"""What one try of a probe does to its counts, and when the next is due."""

from dataclasses import dataclass
from datetime import timedelta
from enum import Enum, auto

from runs.decisions.probes import ProbeResult, ProbeSpec

PORT_CHECK = ProbeSpec(until_ready=True)  # The timing of the check that a replica without probes gets.
SHORTEST_PAUSE = timedelta(seconds=0.1)
LONGEST_QUICK_PAUSE = timedelta(seconds=2)


class Verdict(Enum):
    PASSED = auto()
    FAILED = auto()
    REFUSED = auto()  # Failed, as nothing listens.
    UNKNOWN = auto()  # The replica could not be asked, through no fault of its own.


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    detail: str = ""


def count(result: ProbeResult, finding: Finding) -> ProbeResult:
    successes, failures, problem = result["successes"], result["failures"], result["problem"]
    if finding.verdict is Verdict.PASSED:
        successes, failures = successes + 1, 0
    elif finding.verdict is not Verdict.UNKNOWN:
        successes, failures, problem = 0, failures + 1, finding.detail
    return {"successes": successes, "failures": failures, "problem": problem}


def decide_pause(
    probe: ProbeSpec, result: ProbeResult, verdict: Verdict, *, starting_for: timedelta | None
) -> timedelta | None:
    """None means never again. `result` counts this try, and `starting_for` is None once it is registered."""
    if probe.until_ready and result["successes"] >= probe.ready_after:
        return None
    interval = timedelta(seconds=probe.interval)
    if starting_for is None or verdict in (Verdict.PASSED, Verdict.FAILED):
        return interval
    # Somebody waits for it. This adds about a tenth to the time that it takes to start.
    return min(max(starting_for / 10, SHORTEST_PAUSE), LONGEST_QUICK_PAUSE, interval)
