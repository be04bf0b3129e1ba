"""What can be set in an allowance, and by whom."""

import re
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, StrictBool

from backends.resources import GpuVendor
from dstackd.core.specs.base import Spec
from dstackd.core.specs.durations import OffByDefaultDuration
from dstackd.core.specs.scalars import Count
from dstackd.core.specs.sharing import ANY_GPU, DEFAULT_WARNING_PERCENT, Discipline
from runs.specs.base import MAX_PRIORITY

MAX_WEIGHT = 10**6
MAX_BUDGET = 10**9
MAX_GPU_TYPES = 100

OF_PROJECTS_ONLY = ("discipline", "shares_fairly", "may_borrow", "queue_duration")
# These take nothing from other projects. The rest of a project's own terms are for global admins.
FOR_PROJECT_ADMINS = ("shares_fairly", "queue_duration")

_GPU_NAME = re.compile(r"[a-z0-9][a-z0-9._+-]{0,63}")
_Limit = Annotated[Count, Field(strict=True)]


def _by_quota_name(limits: dict[str, int]) -> dict[str, int]:
    named: dict[str, int] = {}
    for given, limit in limits.items():
        name = given.strip().lower().removeprefix("tpu-")
        if not _GPU_NAME.fullmatch(name) or name in list(GpuVendor):
            raise ValueError(
                f"'{given[:64]}' is not the name of a GPU. Write it like H100, without vendor or memory, "
                f"or write `{ANY_GPU}`"
            )
        if name in named:
            raise ValueError(f"'{name}' is listed twice")
        named[name] = limit
    return dict(sorted(named.items()))


def _refuse_true(value: object) -> object:
    """In a run's durations it asks for the default. Here that is none: the opposite of what is meant."""
    if value is True:
        raise ValueError("Say for how long runs may wait, such as 12h")
    return value


class AllowanceTerms(Spec):
    """Only the fields that are given change. For a limit, null means none."""

    weight: Annotated[float, Field(gt=0, le=MAX_WEIGHT, strict=True)] = 1
    max_gpus: Annotated[
        dict[str, _Limit], Field(max_length=MAX_GPU_TYPES), AfterValidator(_by_quota_name)
    ] = {}
    max_instances: _Limit | None = None
    max_active_runs: _Limit | None = None
    max_priority: Annotated[int, Field(ge=0, le=MAX_PRIORITY, strict=True)] | None = None
    monthly_budget: Annotated[float, Field(ge=0, le=MAX_BUDGET, strict=True)] | None = None
    warn_at_percent: Annotated[int, Field(ge=1, le=100, strict=True)] = DEFAULT_WARNING_PERCENT
    stops_at_budget: StrictBool = False

    discipline: Discipline = Discipline.BACKFILL
    shares_fairly: StrictBool = False
    may_borrow: StrictBool = False
    queue_duration: Annotated[
        OffByDefaultDuration, BeforeValidator(_refuse_true), AfterValidator(lambda seconds: seconds or None)
    ] = None
