"""What users do to parameter sweeps. Each records intent and returns; the loops do the rest."""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta

from django.db import IntegrityError
from django.utils import timezone
from pydantic_core import to_jsonable_python

from dstackd.core.actions.projects import lock_project
from dstackd.core.bulk import prepare_insert
from dstackd.core.changes import atomic_changes
from dstackd.core.deadlocks import outlast_deadlocks
from dstackd.core.errors import AlreadyExists, Refused
from dstackd.core.models import Project, User
from dstackd.core.names import RESOURCE_NAME
from dstackd.core.nudges import Task
from dstackd.core.specs.env import Env
from dstackd.core.text import quoted
from runs.decisions.dependencies import HeldFor
from runs.dependencies import await_runs, bind, find_needed
from runs.models import Dependency, ParameterSweep, Run
from runs.parameter_sweeps.members import Member, admit_members
from runs.parameter_sweeps.progress import get_parameter_sweep
from runs.specs.run import RunSpec
from runs.statuses import RunReason, RunStatus

MAX_RUNS = 10_000


def submit_parameter_sweep(
    project: Project, name: str, spec: RunSpec, envs: Sequence[Env], *, max_running: int | None, actor: User
) -> ParameterSweep:
    """Create a run for each environment, all or none. A repeat returns what the first call has made."""
    RESOURCE_NAME.check("parameter sweep", name)
    request = json.dumps(to_jsonable_python([actor.id, spec, envs, max_running]), sort_keys=True)
    sweep = ParameterSweep(
        project=project,
        user=actor,
        name=name,
        digest=hashlib.sha256(request.encode()).hexdigest(),
        size=len(envs),
        max_running=min(max_running or MAX_RUNS, len(envs)),
    )
    if earlier := _find_earlier(sweep):
        return earlier
    members = admit_members(project, name, spec, envs, actor)
    names = [member.name for member in members]
    if twice := [each for each, count in Counter(names).items() if count > 1]:
        raise Refused(f"A policy gives several runs the name '{twice[0]}'. Tell the server's operator.")
    try:
        outlast_deadlocks(lambda: _create(sweep, members))
    except IntegrityError:  # The constraints on names settle every race.
        if earlier := _find_earlier(sweep):
            return earlier
        if taken := project.runs.existing().filter(name__in=names).values_list("name", flat=True)[:10]:
            raise AlreadyExists(
                f"Parameter sweep '{name}' needs the names of runs that exist: {quoted(sorted(taken))}. "
                "Delete those, or use another name."
            ) from None
        raise
    return sweep


def stop_parameter_sweep(project: Project, name: str, *, abort: bool, actor: User) -> None:
    """From now on none of its runs gets a turn. An abort overrides a stop, never the reverse."""
    reason = RunReason.ABORTED_BY_USER if abort else RunReason.STOPPED_BY_USER
    unfinished = ParameterSweep.objects.filter(id=get_parameter_sweep(project, name).id, finished_at=None)
    with atomic_changes(actor) as changes:
        for sweep in unfinished.select_for_update(no_key=True):
            if sweep.reason not in (reason, RunReason.ABORTED_BY_USER):
                sweep.status, sweep.reason, sweep.due_at = RunStatus.TERMINATING, reason, timezone.now()
                sweep.save()
                changes.record(f"Parameter sweep '{sweep}' {'aborted' if abort else 'stopped'}", project)
                changes.nudge(Task.PROCESS_PARAMETER_SWEEP, sweep.id)


def _find_earlier(sweep: ParameterSweep) -> ParameterSweep | None:
    earlier = sweep.project.parameter_sweeps.filter(name=sweep.name).first()
    if earlier is not None and earlier.digest != sweep.digest:
        raise AlreadyExists(
            f"Parameter sweep '{sweep}' exists already, from another request. Use another name."
        )
    return earlier


def _create(sweep: ParameterSweep, members: Sequence[Member]) -> None:
    after = dict.fromkeys(name for member in members for name in member.template.after)
    needed = find_needed(sweep.project, after, by=[member.name for member in members])
    sweep.submitted_at = sweep.due_at = timezone.now()
    inserts = _prepare_runs(sweep, members, needed)
    with atomic_changes(sweep.user) as changes:
        sweep.save(force_insert=True)
        for insert in inserts:
            insert()
        # Last, so that the project's other submissions go on meanwhile. Should one of them want the name of
        # one of these runs, each waits for the other, and the database turns one back. That one tries again.
        lock_project(sweep.project)
        await_runs(changes, needed.values(), now=timezone.now())
        changes.record(
            f"Parameter sweep '{sweep}' created, with the runs {members[0].name} to {members[-1].name}",
            sweep.project,
        )
        changes.nudge(Task.PROCESS_PARAMETER_SWEEP, sweep.id)


def _prepare_runs(
    sweep: ParameterSweep, members: Sequence[Member], needed: Mapping[str, Run]
) -> list[Callable[[], object]]:
    runs: list[Run] = []
    uploads = []
    dependencies: list[Dependency] = []
    for num, member in enumerate(members):
        template = member.template
        # Lists show the latest first. So they begin with the runs that start first, and not with any.
        submitted_at = sweep.submitted_at - timedelta(microseconds=num)
        run = Run(
            project_id=sweep.project_id,
            user_id=sweep.user_id,
            name=member.name,
            spec=member.spec,
            given_spec=member.given_spec,
            repo_name=template.spec.repo_id or "",
            priority=template.spec.configuration.priority or 0,
            status=RunStatus.PENDING,
            held_for=HeldFor.TURN,
            hold_note=sweep.turn_note,
            parameter_sweep_id=sweep.id,
            member_num=num,
            submitted_at=submitted_at,
            triggered_at=submitted_at,
            processed_at=submitted_at,
        )
        runs.append(run)
        dependencies += bind(run, [needed[name] for name in template.after])
        uploads += [Run.uploads.through(run_id=run.id, upload_id=upload.id) for upload in template.uploads]
    return [prepare_insert(rows) for rows in (runs, dependencies, uploads) if rows]
