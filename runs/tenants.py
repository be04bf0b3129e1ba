"""Loads the jobs that hold room in a domain."""

import json
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet, Value

from dstackd.core.column_texts import Joined, as_text
from dstackd.core.prepared import prepared
from fleets.models import Allocation
from fleets.statuses import Desired
from runs.decisions.standing import Owner, Rank, Tenant
from runs.models import Job
from runs.statuses import JobStatus

_OF_A_SEAT = ("allocation__instance_id", as_text("allocation__blocks"), "price", "allocation__ending")
_OF_A_JOB = (
    *(as_text("id"), "status", "run_id", "project_id", "run__user_id", "run__priority", "is_preemptible"),
    *("gpu_name", "gpu_count", "placed_at", "started_at", "time_limit", "group", "is_requeued"),
)

# By domain and job. Until its allocation is told to stop, a pass has use for nothing of these that can
# change, but for the price.
_steady: dict[frozenset[UUID], dict[str, Tenant]] = {}


def load_tenants(
    project_ids: Collection[UUID], *, with_launches: bool, with_prices: bool, now: datetime
) -> list[Tenant]:
    rows: dict[str, Any] = {}
    if with_launches:  # They count against quotas. First, so that one that is seated meanwhile is not missed.
        launching = Job.objects.filter(project__in=project_ids, awaited__isnull=False)
        seat = ("awaited_id", Value("[]"), "awaited__offer_data__price", Value(""))
        rows |= {row[0]: row for row in launching.values_list(*_OF_A_JOB, *seat)}
    domain = frozenset(project_ids)
    remembered = {} if with_prices else _steady.get(domain, {})
    running_ids, other_ids = _held_ids(project_ids)
    known = {it: remembered[it] for it in running_ids if it in remembered}
    unknown_ids = [UUID(it) for it in (*running_ids, *other_ids) if it not in known]
    rows |= {row[0]: row for row in _placed(unknown_ids, project_ids)}
    read = dict(_read(rows.values(), now))
    _steady[domain] = known | {it: tenant for it, tenant in read.items() if _is_steady(rows[it][1], tenant)}
    return list((known | read).values())


def _held_ids(project_ids: Collection[UUID]) -> tuple[list[str], list[str]]:
    """Of the allocations on the domain's hosts: those that are to go on running, and the others."""
    joined = dict(_joined_held_ids(project_ids))
    return joined.get(True, "").split(), joined.get(False, "").split()


@prepared
def _joined_held_ids(project_ids: Collection[UUID]) -> QuerySet[Allocation, tuple[bool, str]]:
    held = Allocation.objects.filter(instance__project__in=project_ids, released_at=None)
    by_intent = held.annotate(goes_on=Q(desired=Desired.RUN, ending="")).values_list("goes_on")
    return by_intent.annotate(ids=Joined("id"))


@prepared
def _placed(allocation_ids: Collection[UUID], project_ids: Collection[UUID]) -> QuerySet[Job, Any]:
    """Also the jobs that a project has left behind on a fleet that it no longer imports."""
    placed = Job.objects.filter(allocation__isnull=False, allocation__released_at=None)
    rows = placed.values_list(*_OF_A_JOB, *_OF_A_SEAT)
    left_behind = rows.filter(project__in=project_ids).exclude(allocation__instance__project__in=project_ids)
    return rows.filter(allocation__id__in=allocation_ids).union(left_behind, all=True)


def _is_steady(status: str, tenant: Tenant) -> bool:
    """A preemptible one's priority matters, and may change. A replica drains before it is told to stop."""
    return status == JobStatus.RUNNING and tenant.rank.is_firm and not tenant.is_service


def _read(rows: Collection[Any], now: datetime) -> Iterator[tuple[str, Tenant]]:
    leaving_ids = _with_stop_duration([row[0] for row in rows if row[1] == JobStatus.TERMINATING])
    for job_id, _, run_id, project_id, user_id, priority, is_preemptible, gpu_name, gpu_count, *rest in rows:
        placed_at, started_at, time_limit, group, is_requeued, host_id, blocks, price, ending = rest
        tenant = Tenant(
            run_id,
            Owner(project_id, user_id),
            Rank(priority, is_firm=not is_preemptible),
            host_id,
            tuple(json.loads(blocks)),
            gpu_name,
            gpu_count,
            price or 0,
            since=placed_at or now,
            ends_by=None if time_limit is None else (started_at or now) + time_limit,
            is_service=bool(group),
            is_leaving=bool(ending) or job_id in leaving_ids,
            is_requeued=is_requeued,
        )
        yield job_id, tenant


def _with_stop_duration(job_ids: Collection[str]) -> set[str]:
    """One that has it `off` may ignore its stop for ever."""
    if not job_ids:
        return set()
    durations = Job.objects.filter(id__in=job_ids).values_list(as_text("id"), "spec__stop_duration")
    return {job_id for job_id, seconds in durations if seconds is not None}
