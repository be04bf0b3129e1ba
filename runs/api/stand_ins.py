"""An older client that follows a run to its end crashes unless the run has a job. A held run has none."""

from uuid import UUID

from dstackd.core.models import Project
from runs.job_specs import build_job_specs
from runs.models import Job, Run
from runs.services.groups import parts_of
from runs.statuses import JobReason, RunReason


def stand_in_job(run: Run) -> Job:
    """For a run that has ended while it was held. It is never stored."""
    has_failed = run.reason == RunReason.JOB_FAILED
    reason = JobReason.EXECUTOR_ERROR if has_failed else RunReason(run.reason).job_reason
    return Job(
        id=run.id,
        submission_num=0,
        deployment_num=run.deployment_num,
        spec=build_job_specs(next(iter(parts_of(run.run_spec))))[0].model_dump(mode="json"),
        status=reason.final_status,
        reason=reason,
        message=run.hold_explanation,
        submitted_at=run.submitted_at,
        finished_at=run.finished_at,
    )


def is_stand_in(job_id: UUID, project: Project, run_name: str) -> bool:
    """It has its run's id. So it has no output, and its events are the run's."""
    return project.runs.filter(id=job_id, name=run_name).exclude(held_for="").exists()
