"""Stores estimated starts. It runs apart from the pass, which would otherwise take many times as long."""

from datetime import datetime
from uuid import UUID

from django.db import transaction

from dstackd.core.bulk import update_rows
from fleets.capacity import load_capacities
from fleets.sharing import domain_of
from runs.decisions.forecast import MAX_STARTS, decide_starts
from runs.models import Job
from runs.queue import as_queue, load_head
from runs.standing import load_limits, load_standing
from runs.supply import load_supplies


def store_forecast(project_id: UUID, *, now: datetime) -> None:
    """For all of its domain."""
    project_ids = domain_of(project_id)
    starts = _decide(project_ids, now)
    waiting = Job.objects.waiting().filter(project__in=project_ids)
    stored = dict(waiting.exclude(expected_at=None).values_list("id", "expected_at"))
    if stale_ids := [it for it in starts.keys() | stored.keys() if starts.get(it) != stored.get(it)]:
        with transaction.atomic():
            jobs = list(waiting.filter(id__in=stale_ids).unlocked().only("id"))
            for job in jobs:
                job.expected_at = starts.get(job.id)
            update_rows({job: {"expected_at"} for job in jobs})


def _decide(project_ids: list[UUID], now: datetime) -> dict[UUID, datetime]:
    standing = load_standing(project_ids, load_limits(project_ids, now=now), now=now)
    if not any(tenant.ends_by for tenant in standing.tenants):
        return {}
    head = load_head(*project_ids, room=MAX_STARTS, now=now)
    queue = as_queue(head, now=now)
    supplies = load_supplies(queue, load_capacities(project_ids), now=now)
    starts = decide_starts(queue, supplies, standing, {it.job_id: it.wait_until for it in head})
    return {job_id: at for job_id, at in starts.items() if at > now}
