"""Loads who holds what in a domain, and what each may have."""

from collections.abc import Collection, Mapping
from datetime import datetime
from uuid import UUID

from django.db.models import QuerySet

from dstackd.core.models import Allowance, Consumption
from dstackd.core.prepared import prepared
from dstackd.core.specs.sharing import Discipline, decayed
from runs.decisions.standing import Limits, Owner, Standing
from runs.tenants import load_tenants


def load_limits(project_ids: Collection[UUID], *, now: datetime) -> dict[Owner, Limits]:
    rows = _allowances(project_ids)
    return {Owner(row.project_id, row.user_id): as_limits(row, now=now) for row in rows}


@prepared
def _allowances(project_ids: Collection[UUID]) -> QuerySet[Allowance]:
    return Allowance.objects.filter(project__in=project_ids).select_related("project", "user")


def as_limits(row: Allowance, *, now: datetime) -> Limits:
    return Limits(
        f"user {row.user}" if row.user else f"project {row.project}",
        row.weight,
        row.max_gpus,
        row.max_instances,
        row.max_active_runs,
        row.money_left(now),
        Discipline(row.discipline),
        row.shares_fairly,
        row.may_borrow,
    )


def load_standing(
    project_ids: Collection[UUID], limits: Mapping[Owner, Limits], *, now: datetime
) -> Standing:
    has_shares = len(project_ids) > 1 or any(each.shares_fairly for each in limits.values())
    gpu_hours = {
        Owner(row.project_id, row.user_id): decayed(row.gpu_hours, age=now - row.counted_until)
        for row in (Consumption.objects.filter(project__in=project_ids) if has_shares else ())
    }
    has_budgets = any(each.money_left is not None for each in limits.values())
    tenants = load_tenants(project_ids, with_launches=bool(limits), with_prices=has_budgets, now=now)
    return Standing(now, limits, tenants, gpu_hours)
