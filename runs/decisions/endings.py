"""Why a job ends, from how its workload did."""

from fleets.statuses import Ending
from runs.statuses import JobReason

_REASONS = {
    Ending.STOPPED: JobReason.MAX_DURATION_EXCEEDED,  # Any other stop gives the job its reason beforehand.
    Ending.TIMED_OUT: JobReason.MAX_DURATION_EXCEEDED,
    Ending.OVER_LOG_QUOTA: JobReason.LOG_QUOTA_EXCEEDED,
    Ending.FAILED_TO_START: JobReason.EXECUTOR_ERROR,
    Ending.NO_CONTAINER: JobReason.CREATING_CONTAINER_ERROR,
    Ending.PORTS_TAKEN: JobReason.PORTS_BINDING_FAILED,
    Ending.VOLUME_ERROR: JobReason.VOLUME_ERROR,
}


def decide_job_reason(ending: Ending, exit_status: int | None, *, may_be_taken_back: bool) -> JobReason:
    if ending is Ending.EXITED:
        return JobReason.DONE_BY_RUNNER if exit_status == 0 else JobReason.EXITED_WITH_ERROR
    if ending in (Ending.LOST, Ending.UNREACHABLE):
        return JobReason.INTERRUPTED if may_be_taken_back else JobReason.INSTANCE_UNREACHABLE
    return _REASONS[ending]
