"""Steps in a job's life, shared by the actions, the scheduler and the run loop."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from dstackd.core.text import storable
from runs.decisions.demand import Demand
from runs.decisions.retry import WITHOUT_END, decide_wait_until
from runs.job_specs import JobSpec, build_demand, build_job_specs
from runs.lanes import lane_of, turn_of
from runs.models import Job, Run
from runs.specs.extras import read_extras
from runs.statuses import JobReason, JobStatus


def submit_jobs(
    changes: Changes, run: Run, previous: Sequence[Job] = (), *, is_retry: bool = False, now: datetime
) -> list[Job]:
    """Queue a new submission of each of the run's jobs, in place of the `previous` ones, which have ended."""
    demand = build_demand(run.run_spec)
    earlier = {job.job_num: job for job in previous}
    # The replica waits as one, so all of its jobs count from the last of them to end.
    window_from = max(job.next_window_from(now) for job in previous) if is_retry else run.triggered_at
    # Its master may have been done when the other nodes lost their room.
    was_requeued = any(job.is_requeued for job in previous)
    fields = {"wait_until": now + WITHOUT_END} if was_requeued else {}
    return [
        submit_job(changes, run, spec, demand, earlier.get(spec.job_num), window_from, now=now, **fields)
        for spec in build_job_specs(run.run_spec)
    ]


def submit_job(
    changes: Changes,
    run: Run,
    spec: JobSpec,
    demand: Demand,
    before: Job | None,
    window_from: datetime,
    *,
    now: datetime,
    **fields: object,
) -> Job:
    wait_until = max(
        decide_wait_until(spec.retry, window_from=window_from),
        window_from + (run.project.queue_duration or timedelta()),
    )
    extras = read_extras(run.run_spec.merged_profile.tags)
    # Nobody chose the moment of these, so a cluster that happens to be busy must not fail them.
    is_patient = run.parameter_sweep_id or (extras.after and spec.retry is None)
    usual = {
        "deployment_num": run.deployment_num,
        "wait_until": now + WITHOUT_END if is_patient else wait_until,
    }
    job = Job(
        project_id=run.project_id,
        run=run,
        name=spec.job_name,
        replica_num=spec.replica_num,
        job_num=spec.job_num,
        submission_num=before.submission_num + 1 if before else 0,
        spec=spec.model_dump(mode="json"),
        demand=demand.model_dump(mode="json"),
        shape=demand.shape,
        has_volumes=bool(demand.volumes),
        time_limit=spec.time_limit,
        is_preemptible=extras.is_preemptible,
        retry_window_from=window_from,
        earlier_cost=before.total_cost(now) if before else 0,
        submitted_at=now,
        **usual | fields,
    )
    job.lane, job.turn = lane_of(job, run), turn_of(run)
    changes.record(f"Job created, submission {job.submission_num}", changes.create(job))
    if before is not None:
        changes.update(before, superseded=True)
    changes.nudge(Task.PROCESS_DOMAIN, run.project_id)
    return job


def terminate_job(changes: Changes, job: Job, reason: JobReason, message: str = "") -> None:
    why = f"{reason}: {message}" if message else reason
    changes.transition(job, JobStatus.TERMINATING, why=why, reason=reason, message=storable(message))
