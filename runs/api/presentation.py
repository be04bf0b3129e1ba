"""Runs as the client reads them. Stored specs are in wire form already, so none is parsed here."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from uuid import UUID

from django.db.models import F, Window
from django.db.models.functions import RowNumber
from django.utils import timezone

from dstackd.core.api.wire import ClientVersion, Json
from runs.api.status_texts import job_error, job_status_message, run_error, run_status_message
from runs.models import Job, Run
from runs.specs.older_clients import patch_run_spec
from runs.statuses import RunStatus

MAX_SUBMISSIONS_SHOWN = 100

JobKey = tuple[UUID, int, int]


def present_run(run: Run, version: ClientVersion) -> Json:
    return present_runs([run], version, submissions=MAX_SUBMISSIONS_SHOWN)[0]


def present_runs(runs: Sequence[Run], version: ClientVersion, *, submissions: int | None) -> list[Json]:
    """Show the latest `submissions` of each job or, with None, no jobs."""
    unread = ["demand"] if submissions is not None else ["demand", "spec", "placement"]
    current: defaultdict[UUID, list[Job]] = defaultdict(list)
    for job in Job.objects.current().filter(run__in=[run.id for run in runs]).defer(*unread):
        current[job.run_id].append(job)
    retried = {run_id for run_id, jobs in current.items() if any(job.submission_num for job in jobs)}
    earlier = _load_earlier(retried, (submissions or 1) - 1)

    now, presented = timezone.now(), []
    for run in runs:
        jobs = [] if submissions is None else current[run.id]
        shown = [_present_job(job, [*earlier[_key(job)], job] if submissions else []) for job in jobs]
        presented.append(_present_run(run, current[run.id], shown, version, now))
    return presented


def _load_earlier(run_ids: set[UUID], count: int) -> defaultdict[JobKey, list[Job]]:
    earlier: defaultdict[JobKey, list[Job]] = defaultdict(list)
    if run_ids and count:
        age = Window(
            RowNumber(), partition_by=[F("run"), F("replica_num"), F("job_num")], order_by="-submission_num"
        )
        jobs = Job.objects.filter(run__in=run_ids, superseded=True).defer("demand", "spec")
        for job in jobs.alias(age=age).filter(age__lte=count).order_by("submission_num"):
            earlier[_key(job)].append(job)
    return earlier


def _key(job: Job) -> JobKey:
    return job.run_id, job.replica_num, job.job_num


def _present_run(run: Run, jobs: list[Job], shown: list[Json], version: ClientVersion, now: datetime) -> Json:
    master_submissions = shown[0]["job_submissions"] if shown else []
    awaits_trigger = run.status == RunStatus.PENDING and not run.retry_count
    return {
        "id": run.id,
        "project_name": run.project.name,
        "user": run.user.name,
        "fleet": run.fleet and {"id": run.fleet.id, "name": run.fleet.name},
        "submitted_at": run.submitted_at,
        "last_processed_at": run.processed_at,
        "status": run.status,
        "status_message": run_status_message(run, jobs),
        "termination_reason": run.reason or None,
        "error": run_error(run),
        "run_spec": patch_run_spec(run.spec, version),
        "jobs": shown,
        "latest_job_submission": master_submissions[-1] if master_submissions else None,
        "cost": round(sum(job.total_cost(now) for job in jobs), 4),
        "service": None,
        "deployment_num": run.deployment_num,
        "deleted": run.deleted_at is not None,
        "next_triggered_at": run.resume_at if awaits_trigger else None,
    }


def _present_job(job: Job, submissions: Sequence[Job]) -> Json:
    return {"job_spec": job.spec, "job_submissions": [_present_submission(row) for row in submissions]}


def _present_submission(job: Job) -> Json:
    return {
        "id": job.id,
        "submission_num": job.submission_num,
        "deployment_num": job.deployment_num,
        "submitted_at": job.submitted_at,
        "last_processed_at": job.finished_at or job.started_at or job.placed_at or job.submitted_at,
        "finished_at": job.finished_at,
        "status": job.status,
        "status_message": job_status_message(job),
        "termination_reason": job.reason or None,
        "termination_reason_message": job.message or None,
        "error": job_error(job),
        "exit_status": job.exit_status,
        "probes": [],
        **(job.placement or {"job_provisioning_data": None, "job_runtime_data": None}),
    }
