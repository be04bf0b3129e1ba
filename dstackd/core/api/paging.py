from collections.abc import Callable
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar
from uuid import UUID

from django.db.models import Q, QuerySet
from pydantic import AfterValidator, Field

from dstackd.core.api.wire import Body, Json, SearchText

Row = TypeVar("Row")


def _in_utc(moment: datetime) -> datetime:
    try:
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except OverflowError:
        raise ValueError("the time is out of range") from None


Moment = Annotated[datetime, AfterValidator(_in_utc)]


def page_of(
    rows: QuerySet[Any, Row],
    by: str,
    *,
    after: datetime | None,
    after_id: UUID | None,
    ascending: bool,
    limit: int,
) -> list[Row]:
    """The rows past (`after`, `after_id`). The id breaks ties, so equal times lose and repeat nothing."""
    past, sign = ("gt", "") if ascending else ("lt", "-")
    if after is not None:
        beyond = Q(**{f"{by}__{past}": after})
        if after_id is not None:
            # Spelled with a plain bound on the time, which the index can start from.
            beyond = Q(**{f"{by}__{past}e": after}) & (beyond | Q(**{f"id__{past}": after_id}))
        rows = rows.filter(beyond)
    return list(rows.order_by(sign + by, sign + "id")[:limit])


class PageByCreation(Body):
    prev_created_at: Moment | None = None
    prev_id: UUID | None = None
    ascending: bool = False

    def of(self, rows: QuerySet[Any, Row], limit: int) -> list[Row]:
        after, after_id = self.prev_created_at, self.prev_id
        return page_of(
            rows, "created_at", after=after, after_id=after_id, ascending=self.ascending, limit=limit
        )


class NamedPage(PageByCreation):
    """How users and projects are listed."""

    name_pattern: SearchText | None = None
    return_total_count: bool = False
    limit: Annotated[int, Field(ge=0, le=2000)] = 2000

    def answer(self, key: str, rows: QuerySet[Any, Row], present: Callable[[Row], Json]) -> Json | list[Json]:
        rows = rows.filter(name__icontains=self.name_pattern or "")
        page = [present(row) for row in self.of(rows, self.limit)]
        return {"total_count": rows.count(), key: page} if self.return_total_count else page
