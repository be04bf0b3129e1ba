"""Loads who holds what in a domain, and what each may have."""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from uuid import UUID

from dstackd.core.models import Allowance, Consumption
from dstackd.core.specs.sharing import Discipline, decayed
from runs.decisions.standing import Limits, Owner, Rank, Standing, Tenant
from runs.models import Job
from runs.statuses import JobStatus

_OF_A_JOB = (
    *("run_id", "project_id", "run__user_id", "run__priority", "is_preemptible", "gpu_name", "gpu_count"),
    *("placed_at", "started_at", "time_limit", "group", "status", "is_requeued"),
)


def load_limits(project_ids: Collection[UUID], *, now: datetime) -> dict[Owner, Limits]:
    rows = Allowance.objects.filter(project__in=project_ids).select_related("project", "user")
    return {Owner(row.project_id, row.user_id): as_limits(row, now=now) for row in rows}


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
    return Standing(now, limits, list(_load_tenants(project_ids, now, with_launches=bool(limits))), gpu_hours)


def _load_tenants(project_ids: Collection[UUID], now: datetime, *, with_launches: bool) -> Iterator[Tenant]:
    jobs = Job.objects.filter(project__in=project_ids)
    placed = jobs.filter(allocation__isnull=False, allocation__released_at=None)
    where = ("allocation__instance_id", "allocation__blocks", "price", "allocation__ending")
    rows = list(placed.values_list(*where, *_OF_A_JOB))
    if with_launches:  # They count against quotas, and hold no block that another could wait for.
        launching = jobs.filter(awaited__isnull=False)
        for host_id, price, *rest in launching.values_list(
            "awaited_id", "awaited__offer_data__price", *_OF_A_JOB
        ):
            rows.append((host_id, (), price or 0, "", *rest))
    for host_id, blocks, price, ending, run_id, project_id, user_id, priority, is_preemptible, *rest in rows:
        gpu_name, gpu_count, placed_at, started_at, time_limit, group, status, is_requeued = rest
        is_leaving = bool(ending) or status == JobStatus.TERMINATING
        yield Tenant(
            run_id,
            Owner(project_id, user_id),
            Rank(priority, is_firm=not is_preemptible),
            host_id,
            tuple(blocks),
            gpu_name,
            gpu_count,
            price,
            since=placed_at or now,
            ends_by=None if time_limit is None else (started_at or now) + time_limit,
            is_service=bool(group),
            is_leaving=is_leaving,
            is_requeued=is_requeued,
        )
