"""How many replicas a group wants."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from runs.specs.replica_groups import ReplicaGroup
from runs.specs.scaling import ScalingSpec

DEFAULT_WINDOW_SECONDS = 60


@dataclass(frozen=True)
class Count:
    wanted: int
    scaled_at: datetime
    watched_from: datetime | None = None  # Since when its requests have been counted without a gap.


def window_of(scaling: ScalingSpec) -> timedelta:
    return timedelta(seconds=scaling.window or DEFAULT_WINDOW_SECONDS)


def decide_count(group: ReplicaGroup, last: Count | None, requests: int | None, *, now: datetime) -> Count:
    """`requests` are those of the window. With 0 instead of None, earlier ones still wait for a replica."""
    least, most, scaling = group.replicas.min or 0, group.replicas.max or 0, group.scaling
    needed = 0
    if scaling is not None and requests is not None:
        needed = max(math.ceil(requests / window_of(scaling).total_seconds() / scaling.target), 1)
    wanted = min(max(needed, least), most)
    if scaling is None or last is None:  # A new group may take another's place, and its load.
        return Count(wanted, last.scaled_at if last else now)
    # A new range is a deployment and no scaling, so it leaves the clock alone.
    watched_from = last.watched_from or now
    kept = Count(min(max(last.wanted, least), most), last.scaled_at, watched_from)
    if wanted > kept.wanted:
        due_at = kept.scaled_at + timedelta(seconds=scaling.scale_up_delay) if kept.wanted else now
    else:
        due_at = max(
            kept.scaled_at + timedelta(seconds=scaling.scale_down_delay), watched_from + window_of(scaling)
        )
    return Count(wanted, now, watched_from) if wanted != kept.wanted and now >= due_at else kept
