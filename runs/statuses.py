"""Statuses, reasons and the legal steps between them. The names are dstack's, since its clients read them."""

from collections.abc import Collection
from enum import StrEnum

from fleets.specs.profile import RetryEvent


class JobStatus(StrEnum):
    SUBMITTED = "submitted"
    PROVISIONING = "provisioning"
    PULLING = "pulling"
    RUNNING = "running"
    TERMINATING = "terminating"
    DONE = "done"
    FAILED = "failed"
    TERMINATED = "terminated"
    ABORTED = "aborted"


class RunStatus(StrEnum):
    PENDING = "pending"
    SUBMITTED = "submitted"
    PROVISIONING = "provisioning"
    RUNNING = "running"
    TERMINATING = "terminating"
    DONE = "done"
    FAILED = "failed"
    TERMINATED = "terminated"


class JobReason(StrEnum):
    DONE_BY_RUNNER = "done_by_runner"
    ABORTED_BY_USER = "aborted_by_user"
    TERMINATED_BY_USER = "terminated_by_user"
    TERMINATED_BY_SERVER = "terminated_by_server"
    SCALED_DOWN = "scaled_down"
    MAX_DURATION_EXCEEDED = "max_duration_exceeded"
    INACTIVE = "inactivity_duration_exceeded"
    UNDERUSED = "terminated_due_to_utilization_policy"
    NO_CAPACITY = "failed_to_start_due_to_no_capacity"
    INTERRUPTED = "interrupted_by_no_capacity"
    EXITED_WITH_ERROR = "container_exited_with_error"
    CREATING_CONTAINER_ERROR = "creating_container_error"
    PORTS_BINDING_FAILED = "ports_binding_failed"
    EXECUTOR_ERROR = "executor_error"
    INSTANCE_UNREACHABLE = "instance_unreachable"
    NOT_UP_IN_TIME = "waiting_instance_limit_exceeded"
    GATEWAY_ERROR = "gateway_error"
    VOLUME_ERROR = "volume_error"
    LOG_QUOTA_EXCEEDED = "log_quota_exceeded"

    @property
    def final_status(self) -> JobStatus:
        return _JOB_ENDINGS.get(self, JobStatus.FAILED)

    @property
    def retry_event(self) -> RetryEvent | None:
        if self.final_status is not JobStatus.FAILED:
            return None
        special = {
            JobReason.NO_CAPACITY: RetryEvent.NO_CAPACITY,
            JobReason.INTERRUPTED: RetryEvent.INTERRUPTION,
        }
        return special.get(self, RetryEvent.ERROR)


class RunReason(StrEnum):
    ALL_JOBS_DONE = "all_jobs_done"
    JOB_FAILED = "job_failed"
    RETRY_LIMIT_EXCEEDED = "retry_limit_exceeded"
    SERVER_ERROR = "server_error"
    STOPPED_BY_USER = "stopped_by_user"
    ABORTED_BY_USER = "aborted_by_user"

    @property
    def job_reason(self) -> JobReason:
        return _RUN_ENDINGS[self][0]

    @property
    def final_status(self) -> RunStatus:
        return _RUN_ENDINGS[self][1]


_JOB_ENDINGS = {
    JobReason.DONE_BY_RUNNER: JobStatus.DONE,
    JobReason.ABORTED_BY_USER: JobStatus.ABORTED,
    JobReason.TERMINATED_BY_USER: JobStatus.TERMINATED,
    JobReason.TERMINATED_BY_SERVER: JobStatus.TERMINATED,
    JobReason.MAX_DURATION_EXCEEDED: JobStatus.TERMINATED,
    JobReason.SCALED_DOWN: JobStatus.TERMINATED,
    JobReason.INACTIVE: JobStatus.TERMINATED,
    JobReason.UNDERUSED: JobStatus.TERMINATED,
}
_RUN_ENDINGS = {
    RunReason.ALL_JOBS_DONE: (JobReason.DONE_BY_RUNNER, RunStatus.DONE),
    RunReason.JOB_FAILED: (JobReason.TERMINATED_BY_SERVER, RunStatus.FAILED),
    RunReason.RETRY_LIMIT_EXCEEDED: (JobReason.TERMINATED_BY_SERVER, RunStatus.FAILED),
    RunReason.SERVER_ERROR: (JobReason.TERMINATED_BY_SERVER, RunStatus.FAILED),
    RunReason.STOPPED_BY_USER: (JobReason.TERMINATED_BY_USER, RunStatus.TERMINATED),
    RunReason.ABORTED_BY_USER: (JobReason.ABORTED_BY_USER, RunStatus.TERMINATED),
}

JOB_PROGRESS = (JobStatus.SUBMITTED, JobStatus.PROVISIONING, JobStatus.PULLING, JobStatus.RUNNING)
FINAL_JOB_STATUSES = (JobStatus.DONE, JobStatus.FAILED, JobStatus.TERMINATED, JobStatus.ABORTED)
RUN_PROGRESS = (RunStatus.SUBMITTED, RunStatus.PROVISIONING, RunStatus.RUNNING)
FINAL_RUN_STATUSES = (RunStatus.DONE, RunStatus.FAILED, RunStatus.TERMINATED)

# `terminating` follows itself when the reason changes, as when an abort overrides a stop.
JOB_STEPS: dict[str, Collection[str]] = {
    JobStatus.SUBMITTED: {JobStatus.PROVISIONING, JobStatus.TERMINATING},
    JobStatus.PROVISIONING: {JobStatus.PULLING, JobStatus.TERMINATING},
    JobStatus.PULLING: {JobStatus.RUNNING, JobStatus.TERMINATING},
    JobStatus.RUNNING: {JobStatus.TERMINATING},
    JobStatus.TERMINATING: {JobStatus.TERMINATING, *FINAL_JOB_STATUSES},
}
RUN_STEPS: dict[str, Collection[str]] = {
    RunStatus.PENDING: {RunStatus.SUBMITTED, RunStatus.TERMINATING},
    **{
        status: {*RUN_PROGRESS, RunStatus.PENDING, RunStatus.TERMINATING} - {status}
        for status in RUN_PROGRESS
    },
    RunStatus.TERMINATING: {RunStatus.TERMINATING, RunStatus.PENDING, *FINAL_RUN_STATUSES},
}
