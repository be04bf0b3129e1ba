"""Reads this server's finished jobs and present hosts as a workload. It writes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from dstackd.core.errors import Refused
from dstackd.core.models import GlobalRole
from dstackd.simulation.workload import Submission, Workload
from fleets.capacity import load_capacities
from fleets.decisions.capacity import FleetCapacity
from runs.decisions.demand import Asker, Demand
from runs.decisions.seats import Waiting
from runs.decisions.standing import Owner, Rank
from runs.models import Job
from runs.standing import load_limits


def load_history(span: timedelta, *, now: datetime) -> Workload:
    names: dict[Owner, str] = {}
    submissions = []
    for submission, user_name in _load_submissions(now - span):
        owner, project_name = submission.waiting.owner, submission.waiting.shape[1].project_name
        names |= {owner.project: project_name, owner: f"{project_name}/{user_name}"}
        submissions.append(submission)
    if not submissions:
        days = span / timedelta(days=1)
        raise Refused(f"No job of the last {days:g} days has run and finished. Try more --days.")
    project_ids = [owner.project_id for owner in names if owner.user_id is None]
    workload = Workload(
        submissions,
        {project_id: _emptied(fleets) for project_id, fleets in load_capacities(project_ids).items()},
        names,
        submissions[0].submitted_at,
        max(it.submitted_at + it.duration for it in submissions),
        # What is left of a budget today says nothing about those days.
        {owner: replace(it, money_left=None) for owner, it in load_limits(project_ids, now=now).items()},
    )
    if not workload.hosts:
        raise Refused("The projects of those jobs have no host now, and a simulation launches none.")
    return workload


def _load_submissions(since: datetime) -> Iterator[tuple[Submission, str]]:
    """Each attempt of a replica that held room, with its user's name."""
    masters = Job.objects.filter(
        job_num=0, submitted_at__gte=since, placed_at__isnull=False, finished_at__isnull=False
    )
    rows = masters.order_by("submitted_at", "id").values_list(
        *("id", "project_id", "project__name", "run__user_id", "run__user__name", "run__user__global_role"),
        *("run__priority", "is_preemptible", "shape", "demand", "time_limit", "spec__stop_duration"),
        *("submitted_at", "placed_at", "finished_at"),
    )
    demands: dict[str, Demand] = {}
    for job_id, project_id, project_name, user_id, user_name, role, *rest in rows.iterator():
        priority, is_preemptible, shape, demand, time_limit, stop_seconds, *times = rest
        submitted_at, placed_at, finished_at = times
        if shape not in demands:  # Its volumes may be gone, and ports are not simulated.
            demands[shape] = Demand.model_validate(demand | {"volumes": [], "port": None})
        waiting = Waiting(
            job_id,
            (shape, Asker(project_name, may_use_local=role == GlobalRole.ADMIN)),
            demands[shape],
            run_id=job_id,
            owner=Owner(project_id, user_id),
            rank=Rank(priority, is_firm=not is_preemptible),
            time_limit=time_limit,
            may_wait=True,
        )
        duration = max(finished_at - placed_at, timedelta(seconds=1))
        yield Submission(waiting, submitted_at, duration, timedelta(seconds=stop_seconds or 0)), user_name


def _emptied(fleets: Sequence[FleetCapacity]) -> list[FleetCapacity]:
    return [
        replace(
            fleet,
            hosts=tuple(
                replace(it, free_blocks=it.layout.all_blocks, trouble=None, is_silent=False)
                for it in fleet.hosts
            ),
            growth=None,
        )
        for fleet in fleets
    ]
