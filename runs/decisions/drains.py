"""What a drain does to each job on its host."""

from enum import StrEnum

from fleets.statuses import Drain


class Fate(StrEnum):
    REPLACE = "replace"  # It serves until its replacement does.
    REQUEUE = "requeue"  # With all of its run's jobs.
    STAY = "stay"  # Until it ends.
    ENDING = "ending"  # Already.


def decide_fate(drain: Drain, *, is_service: bool, is_preemptible: bool, is_ending: bool) -> Fate:
    if is_ending:
        return Fate.ENDING
    if is_service:
        return Fate.REPLACE
    return Fate.REQUEUE if is_preemptible or drain is Drain.ALL else Fate.STAY
