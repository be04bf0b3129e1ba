"""The limits of a running job that the server watches: its duration, its inactivity and its use of GPUs."""

from datetime import datetime, timedelta

from django.conf import settings

from fleets.usage import read_samples
from runs.decisions.utilization import decide_idle_gpu
from runs.models import Job, Run

UTILIZATION_CHECK_INTERVAL = timedelta(seconds=30)


def is_overdue(job: Job, now: datetime) -> bool:
    deadline = _deadline(job)
    return deadline is not None and deadline <= now


def inactive_at(job: Job, run: Run) -> datetime | None:
    duration, active_at = run.inactivity_duration, job.last_active_at
    return None if duration is None or active_at is None else active_at + duration


def why_underused(job: Job, now: datetime) -> str | None:
    policy, first_check_at = job.job_spec.utilization_policy, _first_utilization_check(job)
    if policy is None or first_check_at is None or now < first_check_at:
        return None
    window, threshold = timedelta(seconds=policy.time_window), policy.min_gpu_utilization
    readings = list(read_samples(job.id, since=now - window).values_list("taken_at", "gpu_busy_percent"))
    gpu = decide_idle_gpu(
        readings, below_percent=threshold, window=window, interval=settings.METRICS_INTERVAL, now=now
    )
    return None if gpu is None else f"GPU {gpu} was under {threshold} % busy for {policy.time_window} s."


def next_check_at(job: Job, run: Run, now: datetime) -> datetime | None:
    first = _first_utilization_check(job)
    utilization = first and max(first, now + UTILIZATION_CHECK_INTERVAL)
    moments = (_deadline(job), inactive_at(job, run), utilization)
    return min((moment for moment in moments if moment and moment > now), default=None)


def _deadline(job: Job) -> datetime | None:
    return _after_start(job, job.job_spec.max_duration)


def _first_utilization_check(job: Job) -> datetime | None:
    policy = job.job_spec.utilization_policy
    return _after_start(job, policy.time_window if policy else None)


def _after_start(job: Job, seconds: int | None) -> datetime | None:
    return None if seconds is None or job.started_at is None else job.started_at + timedelta(seconds=seconds)
