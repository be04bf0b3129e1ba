"""What users do to runs. Each records intent and returns; the loops do the rest."""

from collections.abc import Callable, Collection, Iterable
from datetime import datetime
from uuid import UUID

from django.db.models import QuerySet
from django.utils import timezone

from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.deadlocks import outlast_deadlocks
from dstackd.core.errors import AlreadyExists, NotFound, Refused
from dstackd.core.models import GlobalRole, Project, User
from dstackd.core.names import generate_name
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from dstackd.core.text import quoted
from fleets.models import FleetKind
from runs.admission import admit, with_defaults
from runs.ceilings import check_ceilings
from runs.code import check_login
from runs.decisions.updates import changed_fields, changes_to_what_runs, frozen_changes
from runs.dependencies import await_runs, bind, find_needed, names_needed_by
from runs.jobs import submit_jobs
from runs.models import Run, Upload
from runs.services.deployments import create_service, find_rollback, keep_deployment
from runs.services.groups import groups_of
from runs.services.replicas import Replicas
from runs.specs.run import RunSpec
from runs.statuses import RunReason, RunStatus
from runs.uploads import claim_uploads


def get_run(project: Project, *, name: str | None = None, run_id: UUID | None = None) -> Run:
    """By id, a deleted run is found too."""
    if name is None and run_id is None:
        raise Refused("Give the run's `run_name` or `id`.")
    for run in _runs_by_id(project.id, run_id) if run_id else runs_named(project.id, name or ""):
        return run
    raise NotFound(f"Run '{run_id or name}' does not exist in project '{project}'.")


@prepared
def _runs_by_id(project_id: UUID, run_id: UUID) -> QuerySet[Run]:
    return Run.objects.filter(project=project_id, id=run_id).with_names()


@prepared
def runs_named(project_id: UUID, name: str) -> QuerySet[Run]:
    """One or none."""
    return Run.objects.existing().filter(project=project_id, name=name).with_names()


def apply_run(project: Project, spec: RunSpec, *, was_planned: Callable[[Run], bool], actor: User) -> Run:
    """Create the run, or update the active one of that name if it is still as the plan saw it."""
    admitted = admit(spec, project, actor)
    # A parameter sweep that is being inserted may have the name, and want the project's lock.
    return outlast_deadlocks(
        lambda: apply_admitted(project, admitted, spec, was_planned=was_planned, actor=actor)
    )


def apply_admitted(
    project: Project, spec: RunSpec, given: RunSpec, *, was_planned: Callable[[Run], bool], actor: User
) -> Run:
    """The half of `apply_run` that may be in a transaction. `spec` is what `admit` made of `given`."""
    given_spec = None if spec == with_defaults(given, actor) else given.model_dump(mode="json")
    with atomic_changes(actor) as changes:
        lock_project(project)
        now = timezone.now()
        spec = spec.model_copy(update={"run_name": spec.run_name or generate_name(project.runs.existing())})
        current = next(iter(_lock_runs_named(project.id, spec.run_name or "")), None)
        if current is not None and current.finished_at is None:
            if not was_planned(current):
                raise AlreadyExists(
                    f"Run '{current}' is active, and is not as the plan saw it. "
                    "Plan again, or use another name."
                )
            changes.update(current, given_spec=given_spec)
            return _update(changes, current, spec, actor, now)
        if current is not None:
            _delete(changes, current, now)
        return _create(changes, project, spec, given_spec, actor, now)


def roll_back(project: Project, name: str, deployment_num: int | None = None, *, actor: User) -> Run:
    """Deploy an earlier spec of a service again, under a new number."""
    with atomic_changes(actor) as changes:
        for run in project.runs.existing().filter(name=name).locked():
            earlier = find_rollback(run, deployment_num)
            if not actor.is_global_admin and not _was_deployed_by_a_global_admin(run, earlier.run_spec):
                _keep_off_the_local_fleet(run, earlier.run_spec, actor)
            check_ceilings(earlier.run_spec, project, actor)
            changes.record(f"Rolling back to the spec of {earlier}", run)
            changes.update(run, given_spec=earlier.given_spec)
            return _deploy(changes, run, earlier.run_spec, actor, timezone.now())
    raise NotFound(f"Run '{name}' does not exist in project '{project}'.")


def stop_runs(project: Project, names: Collection[str], *, abort: bool, actor: User) -> None:
    """Ask runs to end, without waiting for them. An abort overrides a stop, never the reverse."""
    reason = RunReason.ABORTED_BY_USER if abort else RunReason.STOPPED_BY_USER
    with atomic_changes(actor) as changes:
        for run in _lock_runs(project, names):
            if run.finished_at is None and run.reason not in (reason, RunReason.ABORTED_BY_USER):
                stop_run(changes, run, reason, now=timezone.now())


def stop_run(changes: Changes, run: Run, reason: RunReason, *, now: datetime) -> None:
    changes.transition(run, RunStatus.TERMINATING, why=reason, reason=reason, due_at=now)
    changes.nudge(Task.PROCESS_RUN, run.id)


def delete_runs(project: Project, names: Collection[str], *, actor: User) -> None:
    """Delete all of them or none."""
    with atomic_changes(actor) as changes:
        runs = _lock_runs(project, names)
        if active := sorted(run.name for run in runs if run.finished_at is None):
            raise Refused(f"Active runs cannot be deleted. Stop {quoted(active)} first.")
        for run in runs:
            _delete(changes, run, timezone.now())


def refuse_while_it_has_active_runs(project: Project, **_: object) -> None:
    if names := project.runs.unfinished().values_list("name", flat=True)[:10]:
        raise Refused(f"Project '{project}' still has active runs. Stop {quoted(names)} first.")


@prepared
def _lock_runs_named(project_id: UUID, name: str) -> QuerySet[Run]:
    return Run.objects.existing().filter(project=project_id, name=name).locked()


def _lock_runs(project: Project, names: Collection[str]) -> list[Run]:
    """Unknown names are passed over: the client repeats a request whose answer it did not get."""
    return list(project.runs.existing().filter(name__in=names).defer("spec").locked())


def _create(
    changes: Changes, project: Project, spec: RunSpec, given_spec: object, user: User, now: datetime
) -> Run:
    check_login(spec, project, user)
    uploads = claim_uploads(spec, user, now=now)
    schedule = spec.merged_profile.schedule
    trigger = schedule.next_after(now) if schedule else None
    run = Run(
        project=project,
        user=user,
        name=spec.run_name or "",
        spec=spec.model_dump(mode="json"),
        given_spec=given_spec,
        repo_name=spec.repo_id or "",
        priority=spec.configuration.priority or 0,
        status=RunStatus.PENDING if trigger else RunStatus.SUBMITTED,
        submitted_at=now,
        triggered_at=now,
        processed_at=now,
        resume_at=trigger,
        due_at=trigger,
    )
    run.run_spec = spec
    changes.create(run)
    _hold_for_needed(changes, run, now)
    _give_uploads(changes, run, uploads)
    changes.record(f"Run created with the status {run.status}", run)
    if run.is_service:
        service = create_service(changes, run, now=now)
        if run.status == RunStatus.SUBMITTED:
            Replicas(changes, run, [], now).start_afresh(service, groups_of(spec), run.deployment_num)
            changes.update(run, due_at=now)
            changes.nudge(Task.PROCESS_RUN, run.id)
    elif run.status == RunStatus.SUBMITTED:
        submit_jobs(changes, run, now=now)
    return run


def _hold_for_needed(changes: Changes, run: Run, now: datetime) -> None:
    """Admission has looked the names up too, but a name stays with its run only under the project's lock."""
    needed = list(find_needed(run.project, names_needed_by(run.run_spec), by=[run.name]).values())
    for dependency in bind(run, needed):
        changes.create(dependency)
    await_runs(changes, needed, now=now)


def _give_uploads(changes: Changes, run: Run, uploads: Iterable[Upload]) -> None:
    for upload in uploads:
        changes.create(Run.uploads.through(run_id=run.id, upload_id=upload.id))


def _update(changes: Changes, run: Run, spec: RunSpec, user: User, now: datetime) -> Run:
    """Only a service's code can change, and only to what this user has uploaded."""
    _keep_off_the_local_fleet(run, spec, user)
    if {"file_archives", "repo_code_hash"} & set(changed_fields(run.run_spec, spec)) and run.is_service:
        had = set(run.uploads.values_list("id", flat=True))
        _give_uploads(changes, run, (it for it in claim_uploads(spec, user, now=now) if it.id not in had))
    return _deploy(changes, run, spec, user, now)


def _keep_off_the_local_fleet(run: Run, spec: RunSpec, user: User) -> None:
    """An updated run stays its owner's. A global admin's may run as the server's own user, now or later."""
    if user.is_global_admin or not (run.is_service and run.user.is_global_admin):
        return
    fields = changes_to_what_runs(run.run_spec, spec)
    if fields and run.project.fleets.existing().filter(kind=FleetKind.LOCAL).exists():
        raise Refused(
            f"Run '{run}' is a global admin's and may use the local fleet, so only global admins can change "
            f"{quoted(fields)}. Stop it first, or use another name."
        )


def _was_deployed_by_a_global_admin(run: Run, spec: RunSpec) -> bool:
    """Whoever may have scaled it since."""
    theirs = run.deployments.filter(user__global_role=GlobalRole.ADMIN).order_by("-num")
    return any(not changes_to_what_runs(deployment.run_spec, spec) for deployment in theirs)


def _deploy(changes: Changes, run: Run, spec: RunSpec, user: User, now: datetime) -> Run:
    if frozen := frozen_changes(run.run_spec, spec):
        raise Refused(
            f"Run '{run}' is active, so {quoted(frozen)} cannot change. Stop it first, or use another name."
        )
    if run.status == RunStatus.TERMINATING:
        raise Refused(f"Run '{run}' is terminating. Wait until it has finished, or use another name.")
    fields = changed_fields(run.run_spec, spec)
    changes.update(
        run,
        spec=spec.model_dump(mode="json"),
        priority=spec.configuration.priority,
        deployment_num=run.deployment_num + 1,
        due_at=now,
    )
    if run.is_service:
        keep_deployment(changes, run, fields, user, now=now)
    changes.record(
        f"Run updated to deployment {run.deployment_num}, changing {', '.join(fields) or 'nothing'}", run
    )
    changes.nudge(Task.PROCESS_RUN, run.id)
    return run


def _delete(changes: Changes, run: Run, now: datetime) -> None:
    changes.update(run, deleted_at=now)
    changes.record("Run deleted", run)
