"""A run's rank in its project's queue."""

from typing import Any
from uuid import UUID

from django.utils import timezone

from dstackd.core.changes import atomic_changes
from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from dstackd.core.nudges import Task
from dstackd.core.policies.rulings import under_policies
from runs.actions import get_run
from runs.ceilings import check_priority
from runs.models import Run
from runs.specs.base import MAX_PRIORITY
from runs.specs.run import RunSpec


def change_priority(
    project: Project, priority: int, *, name: str | None = None, run_id: UUID | None = None, actor: User
) -> Run:
    """Change nothing else, and start no deployment. As at apply, a policy may refuse it or pick another."""
    if not 0 <= priority <= MAX_PRIORITY:
        raise Refused(f"A priority is from 0 to {MAX_PRIORITY}, and the highest goes first.")
    seen = _active(get_run(project, name=name, run_id=run_id))
    wanted = RunSpec.model_validate(_with_priority(seen.spec, priority))
    with under_policies("run", wanted, project, actor, edited=["priority"]) as ruled:
        granted = ruled.configuration.priority or 0
        check_priority(granted, project, seen.user_id)
    with atomic_changes(actor) as changes:
        run = _active(Run.objects.locked().get(id=seen.id))
        if run.priority != granted:
            changes.record(f"Run priority changed: {run.priority} -> {granted}", run)
            given = run.given_spec and _with_priority(run.given_spec, priority)
            changes.update(run, priority=granted, spec=_with_priority(run.spec, granted), given_spec=given)
            if not run.held_for:  # Its pass gives the jobs their new turn.
                changes.update(run, due_at=timezone.now())
                changes.nudge(Task.PROCESS_RUN, run.id)
            changes.nudge(Task.PROCESS_DOMAIN, project.id)
        return run


def _active(run: Run) -> Run:
    if run.finished_at is not None:
        raise Refused(f"Run '{run}' has finished, so its priority cannot change.")
    return run


def _with_priority(spec: dict[str, Any], priority: int) -> dict[str, Any]:
    return spec | {"configuration": spec["configuration"] | {"priority": priority}}
