"""Loads who holds what in a domain, and what each may have."""

import json
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Q, Value

from dstackd.core.models import Allowance, Consumption
from dstackd.core.recall import Recall, as_text
from dstackd.core.specs.sharing import Discipline, decayed
from runs.decisions.standing import Limits, Owner, Rank, Standing, Tenant
from runs.models import Job
from runs.statuses import JobStatus

_OF_A_SEAT = (
    *map(as_text, ("allocation__instance_id", "allocation__blocks")),
    *("price", "allocation__ending"),
)
_OF_A_JOB = (
    *map(as_text, ("run_id", "project_id", "run__user_id")),
    *("run__priority", "is_preemptible", "gpu_name", "gpu_count", "time_limit", "group", "is_requeued"),
)
_OF_ITS_PROGRESS = (as_text("id"), "status", "placed_at", "started_at")

_Row = tuple[Any, ...]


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
    return Standing(now, limits, _load_tenants(project_ids, now, with_launches=bool(limits)), gpu_hours)


def _load_tenants(project_ids: Collection[UUID], now: datetime, *, with_launches: bool) -> list[Tenant]:
    rows: dict[str, _Row] = {}
    if with_launches:  # They count against quotas. First, so that one that is seated meanwhile is not missed.
        launching = Job.objects.filter(project__in=project_ids, awaited__isnull=False)
        seat = (as_text("awaited_id"), Value("[]"), "awaited__offer_data__price", Value(""))
        rows |= {row[0]: row for row in launching.values_list(*_OF_ITS_PROGRESS, *seat, *_OF_A_JOB)}
    # A project whose import has been deleted leaves its jobs behind.
    is_here = Q(project__in=project_ids) | Q(allocation__instance__project__in=project_ids)
    placed = Job.objects.filter(is_here, allocation__isnull=False, allocation__released_at=None)
    rows |= {row[0]: row for row in placed.values_list(*_OF_ITS_PROGRESS, *_OF_A_SEAT, *_OF_A_JOB)}
    leaving_ids = _with_stop_duration([it for it, row in rows.items() if row[1] == JobStatus.TERMINATING])
    states = ((it, it in leaving_ids, row[2] or now, row[3] or now, row[4:]) for it, row in rows.items())
    return _tenants.values(frozenset(project_ids), states)


def _read_tenant(state: tuple[str, bool, datetime, datetime, _Row]) -> Tenant:
    _, is_stopping, placed_at, started_at, (host_id, blocks, price, ending, *of_the_job) = state
    run_id, project_id, user_id, priority, is_preemptible, *of_the_job = of_the_job
    gpu_name, gpu_count, time_limit, group, is_requeued = of_the_job
    return Tenant(
        UUID(run_id),
        Owner(UUID(project_id), UUID(user_id)),
        Rank(priority, is_firm=not is_preemptible),
        UUID(host_id),
        tuple(json.loads(blocks)),
        gpu_name,
        gpu_count,
        price or 0,
        since=placed_at,
        ends_by=None if time_limit is None else started_at + time_limit,
        is_service=bool(group),
        is_leaving=bool(ending) or is_stopping,
        is_requeued=is_requeued,
    )


_tenants = Recall(_read_tenant)


def _with_stop_duration(job_ids: Collection[str]) -> set[str]:
    """One that has it `off` may ignore its stop for ever."""
    durations = Job.objects.filter(id__in=job_ids).values_list(as_text("id"), "spec__stop_duration")
    return {job_id for job_id, seconds in durations if seconds is not None}
