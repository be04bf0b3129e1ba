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


def window_of(scaling: ScalingSpec) -> timedelta:
    return timedelta(seconds=scaling.window or DEFAULT_WINDOW_SECONDS)


def decide_count(group: ReplicaGroup, last: Count | None, requests: int | None, *, now: datetime) -> Count:
    """`requests` are those of the window. With 0 instead of None, earlier ones still wait for a replica."""
    least, most, scaling = group.replicas.min or 0, group.replicas.max or 0, group.scaling
    # A new range is a deployment and no scaling, so it leaves the clock alone.
    last = Count(min(max(last.wanted, least), most), last.scaled_at) if last else Count(least, now)
    if scaling is None:
        return last
    needed = (
        0 if requests is None else math.ceil(requests / window_of(scaling).total_seconds() / scaling.target)
    )
    wanted = min(max(needed, least, requests is not None), most)
    delay = timedelta(seconds=scaling.scale_up_delay if wanted > last.wanted else scaling.scale_down_delay)
    if wanted == last.wanted or (last.wanted > 0 and now < last.scaled_at + delay):
        return last
    return Count(int(wanted), now)
