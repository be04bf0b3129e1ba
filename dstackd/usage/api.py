from datetime import datetime
from typing import Annotated, NotRequired, cast
from uuid import UUID

from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.api.routes import ADMINS, Call, ProjectCall, Routes
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body, Names
from dstackd.core.specs.scalars import matching
from dstackd.usage.ledger import recorded_until
from dstackd.usage.metering import Amounts
from dstackd.usage.reports import MONTH_PATTERN, Grouping, entries_for, read_month, summarize, total_of
from fleets.prices import MAX_HOURLY_PRICE, set_hourly_price

Month = Annotated[str, matching(MONTH_PATTERN, "A month is written as in 2026-01")]

routes = Routes()


class GetUsageBody(Body):
    group_by: Annotated[list[Grouping], Field(max_length=len(Grouping))] = [Grouping.MONTH, Grouping.PROJECT]
    first_month: Month | None = None
    last_month: Month | None = None
    project_names: Names | None = None


class SetPriceBody(Body):
    ids: Annotated[list[UUID], Field(max_length=MAX_LIST_ITEMS)]
    price: Annotated[float, Field(ge=0, le=MAX_HOURLY_PRICE, strict=True)]


class UsageAmounts(TypedDict):
    gpu_hours: float
    sampled_gpu_hours: float
    unused_gpu_hours: float
    idle_gpu_hours: float
    cost: float
    unused_cost: float
    idle_cost: float


class UsageRow(UsageAmounts):
    month: NotRequired[str]
    day: NotRequired[str]
    project: NotRequired[str]
    user: NotRequired[str | None]
    gpu: NotRequired[str | None]
    kind: NotRequired[str]


class Usage(TypedDict):
    recorded_until: datetime | None
    rows: list[UsageRow]
    total: UsageAmounts


@routes.server("usage/get")
def get_usage(call: Call, body: GetUsageBody) -> Usage:
    """Get the GPU-hours and cost of the caller's projects, in groups."""
    first, last = (read_month(month) if month else None for month in (body.first_month, body.last_month))
    entries = entries_for(call.user, first, last, body.project_names)
    rows = [
        cast(UsageRow, {**labels, **_present(amounts)})
        for labels, amounts in summarize(entries, body.group_by)
    ]
    return {"recorded_until": recorded_until(), "rows": rows, "total": _present(total_of(entries))}


@routes.project("instances/set_price", ADMINS)
def set_price(call: ProjectCall, body: SetPriceBody) -> None:
    """Set what each of these SSH hosts costs from now on, in dollars an hour."""
    set_hourly_price(call.project, body.ids, body.price, actor=call.user)


def _present(amounts: Amounts) -> UsageAmounts:
    return cast(UsageAmounts, {name: round(amount, 6) for name, amount in amounts._asdict().items()})
