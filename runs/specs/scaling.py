"""How many replicas a service has, and what moves that number."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from backends.resources import Range
from dstackd.core.specs.base import Spec
from dstackd.core.specs.durations import Duration
from fleets.specs.sizes import MAX_REPLICAS

SCALING_WINDOWS = (30, 60, 300)


def _check_window(seconds: int) -> int:
    if seconds not in SCALING_WINDOWS:
        raise ValueError("Use one of " + ", ".join(f"`{window}s`" for window in SCALING_WINDOWS))
    return seconds


class ScalingSpec(Spec):
    metric: Literal["rps"]
    target: Annotated[float, Field(gt=0)]
    window: Annotated[Duration, AfterValidator(_check_window)] | None = None
    scale_up_delay: Duration = 5 * 60
    scale_down_delay: Duration = 10 * 60


def _close_range(replicas: Range[int]) -> Range[int]:
    if replicas.max is None or replicas.max > MAX_REPLICAS:
        raise ValueError(f"Replicas need a maximum of at most {MAX_REPLICAS:,}, as in `1..4`")
    return replicas.model_copy(update={"min": 0}) if replicas.min is None else replicas


# Neither end is None.
ReplicaRange = Annotated[Range[int], AfterValidator(_close_range)]

ONE_REPLICA = Range[int].model_construct(min=1, max=1)


def check_scaling(replicas: Range[int], scaling: ScalingSpec | None) -> None:
    if replicas.min != replicas.max and scaling is None:
        raise ValueError("`replicas` is a range, but nothing moves it. Add `scaling`, or use one number")
    if replicas.min == replicas.max and scaling is not None:
        raise ValueError(
            "`scaling` has no room. Make `replicas` a range, such as `1..4`, or remove `scaling`"
        )
