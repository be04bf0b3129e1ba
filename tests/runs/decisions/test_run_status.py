import pytest

from runs.decisions.run_status import JobFacts, Outcome, Verdict, decide_run_status
from runs.statuses import RunReason, RunStatus


def replicas(*outcomes):
    """`replicas("done running", "failed")` is two replicas, of two jobs and of one."""
    return [
        JobFacts(Outcome[outcome.upper()], job_num, replica_num)
        for replica_num, jobs in enumerate(outcomes)
        for job_num, outcome in enumerate(jobs.split())
    ]


def ending(reason):
    return Verdict(RunStatus.TERMINATING, reason)


CASES = {
    "a failure ends the run": (replicas("running failed"), ending(RunReason.JOB_FAILED)),
    "retries run out": (replicas("running retry_expired"), ending(RunReason.RETRY_LIMIT_EXCEEDED)),
    "a failure outranks expiry": (replicas("retry_expired failed"), ending(RunReason.JOB_FAILED)),
    "the furthest job shows": (replicas("submitted provisioning running"), Verdict(RunStatus.RUNNING)),
    "provisioning outranks submitted": (replicas("submitted provisioning"), Verdict(RunStatus.PROVISIONING)),
    "a done master is not enough": (replicas("done running"), Verdict(RunStatus.RUNNING)),
    "every job is done": (replicas("done done"), ending(RunReason.ALL_JOBS_DONE)),
    "a retry hides its replica": (replicas("running to_retry", "submitted"), Verdict(RunStatus.SUBMITTED)),
    "a retry keeps the run open": (replicas("done", "to_retry"), Verdict(RunStatus.PENDING)),
}


@pytest.mark.parametrize(("jobs", "expected"), CASES.values(), ids=CASES)
def test_run_status_follows_its_jobs(jobs, expected):
    assert decide_run_status(jobs) == expected


def test_master_done_waits_for_the_master_only():
    assert decide_run_status(replicas("done running"), ends_with_master=True) == ending(
        RunReason.ALL_JOBS_DONE
    )
    assert decide_run_status(replicas("running done"), ends_with_master=True) == Verdict(RunStatus.RUNNING)
