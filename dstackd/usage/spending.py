"""What allowances have spent in a month. It is summed from the entries, so it cannot drift from them."""

from collections import defaultdict
from collections.abc import Collection
from datetime import date, datetime
from uuid import UUID

from django.db.models import Sum

from dstackd.core.models import Allowance
from dstackd.core.specs.sharing import month_of
from dstackd.usage.models import Entry
from dstackd.usage.reports import month_after


def count_spending(allowances: Collection[Allowance], *, until: datetime) -> None:
    """Call it in a transaction that holds the mark, which is at `until`."""
    for allowance, spent in load_spending(allowances, month_of(until)).items():
        allowance.spent, allowance.spent_until = spent, until
    Allowance.objects.bulk_update(allowances, ["spent", "spent_until"], batch_size=100)


def load_spending(allowances: Collection[Allowance], month: date) -> dict[Allowance, float]:
    """A user spends what their jobs cost. A project also pays for idle machines, volumes and gateways."""
    entries = Entry.objects.filter(
        day__gte=month, day__lt=month_after(month), project__in={it.project_id for it in allowances}
    )
    costs: defaultdict[tuple[UUID, UUID | None], float] = defaultdict(float)
    for project_id, user_id, cost in entries.values_list("project_id", "user_id").annotate(Sum("cost")):
        for payer_id in {None, user_id}:
            costs[project_id, payer_id] += cost
    return {allowance: costs[allowance.project_id, allowance.user_id] for allowance in allowances}
