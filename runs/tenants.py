"""Loads the jobs that hold room in a domain."""

import json
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Q, Value

from dstackd.core.recall import as_text
from fleets.models import Allocation
from fleets.statuses import Desired
from runs.decisions.standing import Owner, Rank, Tenant
from runs.models import Job
from runs.statuses import JobStatus

REMEMBERED_FROM = 200  # Steady tenants. With fewer, asking which of them are left costs more than it saves.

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
    # A project whose import has been deleted leaves its jobs behind.
    on_own_hosts = Q(allocation__instance__project__in=project_ids)
    placed = Job.objects.filter(
        Q(project__in=project_ids) | on_own_hosts, allocation__isnull=False, allocation__released_at=None
    )
    known: dict[str, Tenant] = {}
    domain = frozenset(project_ids)
    if not with_prices and (remembered := _steady.get(domain)):
        known, other_ids = _still_steady(project_ids, remembered)
        placed = placed.filter(Q(allocation__id__in=other_ids) | ~on_own_hosts)
    rows |= {row[0]: row for row in placed.values_list(*_OF_A_JOB, *_OF_A_SEAT)}
    read = dict(_read(rows.values(), now))
    steady = known | {it: tenant for it, tenant in read.items() if _is_steady(rows[it][1], tenant)}
    _steady[domain] = steady if len(steady) >= REMEMBERED_FROM else {}
    return [*known.values(), *read.values()]


def _still_steady(
    project_ids: Collection[UUID], remembered: dict[str, Tenant]
) -> tuple[dict[str, Tenant], list[str]]:
    """Also returns the ids of the hosts' other allocations. It reads one narrow table instead of three."""
    known, other_ids = {}, []
    held = Allocation.objects.filter(instance__project__in=project_ids, released_at=None)
    for job_id, desired, ending in held.values_list(as_text("id"), "desired", "ending"):
        if desired == Desired.RUN and not ending and job_id in remembered:
            known[job_id] = remembered[job_id]
        else:
            other_ids.append(job_id)
    return known, other_ids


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
    durations = Job.objects.filter(id__in=job_ids).values_list(as_text("id"), "spec__stop_duration")
    return {job_id for job_id, seconds in durations if seconds is not None}
