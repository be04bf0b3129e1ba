"""Runs as the client reads them. Stored specs are in wire form already, so none is parsed here."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from django.db.models import F, QuerySet, Window
from django.db.models.functions import RowNumber
from django.utils import timezone

from dstackd.core.api.routes import Call
from dstackd.core.api.wire import ClientVersion, Json
from dstackd.core.prepared import prepared
from runs.api.quick_endings import show_quick_endings
from runs.api.replies import (
    JobReply,
    RunReply,
    ServiceModelReply,
    ServiceReply,
    SshProxyReply,
    SubmissionReply,
)
from runs.api.stand_ins import stand_in_job
from runs.api.status_texts import job_error, job_status_message, printable, run_error, run_status_message
from runs.attach.address import EndpointAddress, endpoint_address
from runs.models import Job, Run, Service
from runs.queue import show_places
from runs.specs.older_clients import is_older, patch_run_spec
from runs.statuses import JobStatus, RunStatus

MAX_SUBMISSIONS_SHOWN = 100

JobKey = tuple[UUID, int, int]


@dataclass(frozen=True)
class _Viewer:
    version: ClientVersion
    endpoint: EndpointAddress
    now: datetime


def present_run(run: Run, call: Call) -> RunReply:
    presented = _present_runs([run], _current_jobs([run.id]), call, MAX_SUBMISSIONS_SHOWN)[0]
    show_quick_endings(run, presented, call.client_version)
    if run.held_for and run.finished_at and is_older(call.client_version):
        job, viewer = (
            stand_in_job(run),
            _Viewer(call.client_version, endpoint_address(call.request), run.finished_at),
        )
        presented["jobs"] = [_present_job(run, job, [job], viewer)]
    return presented


def present_runs(runs: Sequence[Run], call: Call, *, submissions: int | None) -> list[RunReply]:
    """Show the latest `submissions` of each job or, with None, no jobs."""
    jobs = (_bare_current_jobs if submissions is None else _current_jobs)([run.id for run in runs])
    return _present_runs(runs, jobs, call, submissions)


@prepared
def _current_jobs(run_ids: Collection[UUID]) -> QuerySet[Job]:
    return Job.objects.current().filter(run__in=run_ids).defer("demand")


@prepared
def _bare_current_jobs(run_ids: Collection[UUID]) -> QuerySet[Job]:
    return Job.objects.current().filter(run__in=run_ids).defer("demand", "spec", "placement")


def _present_runs(
    runs: Sequence[Run], current_jobs: Iterable[Job], call: Call, submissions: int | None
) -> list[RunReply]:
    current: defaultdict[UUID, list[Job]] = defaultdict(list)
    for job in current_jobs:
        current[job.run_id].append(job)
    show_places(job for jobs in current.values() for job in jobs)
    retried = {run_id for run_id, jobs in current.items() if any(job.submission_num for job in jobs)}
    earlier = _load_earlier(retried, (submissions or 1) - 1)

    services = Service.objects.in_bulk([run.id for run in runs if run.is_service])
    viewer, presented = _Viewer(call.client_version, endpoint_address(call.request), timezone.now()), []
    for run in runs:
        jobs = [] if submissions is None else current[run.id]
        shown = [
            _present_job(run, job, [*earlier[_key(job)], job] if submissions else [], viewer) for job in jobs
        ]
        presented.append(_present_run(run, services.get(run.id), current[run.id], shown, viewer))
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


def _present_run(
    run: Run, service: Service | None, jobs: list[Job], shown: list[JobReply], viewer: _Viewer
) -> RunReply:
    telling = _most_telling(run, jobs) if service and shown else 0
    master_submissions = shown[telling]["job_submissions"] if shown else []
    awaits_trigger = run.status == RunStatus.PENDING and not run.retry_count
    return {
        "id": run.id,
        "version": run.version,
        "project_name": run.project.name,
        "user": run.user.name,
        "fleet": {"id": run.fleet.id, "name": run.fleet.name} if run.fleet else None,
        "submitted_at": run.submitted_at,
        "last_processed_at": run.processed_at,
        "status": run.status,
        "status_message": run_status_message(run, [job for job in jobs if not job.is_dismissed], service),
        "termination_reason": run.reason or None,
        "error": run_error(run),
        "run_spec": patch_run_spec(run.spec, viewer.version),
        "jobs": shown,
        "latest_job_submission": master_submissions[-1] if master_submissions else None,
        "cost": round(sum(job.total_cost(viewer.now) for job in jobs), 4),
        "service": _present_service(service) if service else None,
        "deployment_num": run.deployment_num,
        "deleted": run.deleted_at is not None,
        "next_triggered_at": run.resume_at if awaits_trigger else None,
    }


def _most_telling(run: Run, replicas: Sequence[Job]) -> int:
    """The position of the replica that says most: one that has failed the service, else one that counts."""
    has_failed = run.status == RunStatus.FAILED
    ranks = [(job.is_dismissed, (job.status == JobStatus.FAILED) != has_failed) for job in replicas]
    return ranks.index(min(ranks))


def _present_service(service: Service) -> ServiceReply:
    model: ServiceModelReply = {"name": service.model_name, "base_url": service.model_url, "type": "chat"}
    return {"url": service.url, "model": model if service.model_name else None, "options": {}}


def _present_job(run: Run, job: Job, submissions: Sequence[Job], viewer: _Viewer) -> JobReply:
    shown = [_present_submission(run, row, viewer) for row in submissions]
    return {"job_spec": job.spec, "job_submissions": shown}


def _present_submission(run: Run, job: Job, viewer: _Viewer) -> SubmissionReply:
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
        "termination_reason_message": printable(job.message, viewer.version),
        "error": job_error(job),
        "exit_status": job.exit_status,
        "probes": [{"success_streak": result["successes"]} for result in job.probe_results],
        "inactivity_secs": _inactivity_seconds(run, job, viewer.now),
        "job_provisioning_data": _present_provisioning(job, viewer.endpoint),
        "job_runtime_data": job.placement and job.placement["job_runtime_data"],
    }


def _inactivity_seconds(run: Run, job: Job, now: datetime) -> int | None:
    if run.inactivity_duration is None or job.last_active_at is None:
        return None
    return max(0, int(((job.finished_at or now) - job.last_active_at).total_seconds()))


def _present_provisioning(job: Job, endpoint: EndpointAddress) -> Json | None:
    """The client takes the SSH endpoint for a jump host on its way to the job."""
    if job.placement is None:
        return None
    proxy: SshProxyReply = {"hostname": endpoint.hostname, "port": endpoint.port, "username": str(job.id)}
    return {**job.placement["job_provisioning_data"], "ssh_proxy": proxy}
