"""Loads who holds what in a domain, and what each may have."""

from collections.abc import Collection, Iterator, Mapping
from datetime import datetime
from uuid import UUID

from django.db.models import Q

from dstackd.core.models import Allowance, Consumption
from dstackd.core.specs.sharing import Discipline, decayed
from runs.decisions.standing import Limits, Owner, Rank, Standing, Tenant
from runs.models import Job
from runs.statuses import JobStatus

_OF_A_SEAT = ("allocation__instance_id", "allocation__blocks", "price", "allocation__ending")
_OF_A_JOB = (
    *("id", "status", "run_id", "project_id", "run__user_id", "run__priority", "is_preemptible"),
    *("gpu_name", "gpu_count", "placed_at", "started_at", "time_limit", "group", "is_requeued"),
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
    rows = {}
    if with_launches:  # They count against quotas. First, so that one that is seated meanwhile is not missed.
        launching = Job.objects.filter(project__in=project_ids, awaited__isnull=False)
        for host_id, price, job_id, status, *rest in launching.values_list(
            "awaited_id", "awaited__offer_data__price", *_OF_A_JOB
        ):
            rows[job_id] = (status, (host_id, (), price or 0, ""), rest)
    # A project whose import has been deleted leaves its jobs behind.
    is_here = Q(project__in=project_ids) | Q(allocation__instance__project__in=project_ids)
    placed = Job.objects.filter(is_here, allocation__isnull=False, allocation__released_at=None)
    for host_id, blocks, price, ending, job_id, status, *rest in placed.values_list(*_OF_A_SEAT, *_OF_A_JOB):
        rows[job_id] = (status, (host_id, tuple(blocks), price, ending), rest)
    leaving_ids = _with_stop_duration([it for it, row in rows.items() if row[0] == JobStatus.TERMINATING])
    for job_id, (_, (host_id, blocks, price, ending), rest) in rows.items():
        run_id, project_id, user_id, priority, is_preemptible, *rest = rest
        gpu_name, gpu_count, placed_at, started_at, time_limit, group, is_requeued = rest
        yield Tenant(
            run_id,
            Owner(project_id, user_id),
            Rank(priority, is_firm=not is_preemptible),
            host_id,
            blocks,
            gpu_name,
            gpu_count,
            price,
            since=placed_at or now,
            ends_by=None if time_limit is None else (started_at or now) + time_limit,
            is_service=bool(group),
            is_leaving=bool(ending) or job_id in leaving_ids,
            is_requeued=is_requeued,
        )


def _with_stop_duration(job_ids: Collection[UUID]) -> set[UUID]:
    """One that has it `off` may ignore its stop for ever."""
    durations = Job.objects.filter(id__in=job_ids).values_list("id", "spec__stop_duration")
    return {job_id for job_id, seconds in durations if seconds is not None}
