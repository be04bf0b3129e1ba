"""The tag `dstackd-after`: a run that waits until others are done."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from uuid import UUID

from django.db.models import Exists, OuterRef, Q

from dstackd.core.changes import Changes
from dstackd.core.errors import NotFound, Refused
from dstackd.core.models import Project
from dstackd.core.nudges import Task
from dstackd.core.text import quoted
from runs.decisions.dependencies import HeldFor, Step, decide_readiness
from runs.decisions.updates import frozen_changes
from runs.holds import BATCH_SIZE, end_held, one_after_another, release
from runs.models import Dependency, Run
from runs.parameter_sweeps.waking import wake_parameter_sweep
from runs.specs.extras import AFTER, read_extras
from runs.specs.run import RunSpec
from runs.statuses import RunReason, RunStatus


def names_needed_by(spec: RunSpec) -> tuple[str, ...]:
    return read_extras(spec.merged_profile.tags).after


def check_dependencies(spec: RunSpec, project: Project) -> None:
    if not (after := names_needed_by(spec)):
        return
    if spec.merged_profile.schedule:
        raise Refused(f"A run with a `schedule` cannot have the tag `{AFTER}`. Remove one of them.")
    name = spec.run_name or ""
    active = project.runs.existing().unfinished().filter(name=name).first()
    # An update in place keeps the runs that it was bound to, whatever has become of their names.
    if active is None or frozen_changes(active.run_spec, spec):
        find_needed(project, after, by=[name])


def find_needed(project: Project, after: Collection[str], *, by: Collection[str]) -> dict[str, Run]:
    """The runs that are named in `after`, if new runs with the names in `by` may wait for them."""
    if not after:
        return {}
    if own := sorted(set(after) & set(by)):
        raise Refused(f"Run '{own[0]}' cannot wait for itself. Remove it from the tag `{AFTER}`.")
    needed = {run.name: run for run in project.runs.existing().filter(name__in=after)}
    if unknown := [name for name in after if name not in needed]:
        raise NotFound(
            f"The tag `{AFTER}` names {quoted(unknown)}, but project '{project}' has no such run. "
            "Submit that first, and put only spaces between names."
        )
    for run in needed.values():
        if run.run_spec.configuration.type != "task" or run.run_spec.merged_profile.schedule:
            raise Refused(
                f"The tag `{AFTER}` names '{run}', which goes on until it is stopped. "
                "Name only tasks without a `schedule`."
            )
    if cycle := _find_cycle(project, after, by):
        raise Refused(
            f"The tag `{AFTER}` makes a cycle: {' after '.join(repr(name) for name in cycle)}. "
            "Remove a name from it, or give the run another name."
        )
    return {name: needed[name] for name in after}


def bind(run: Run, needed: Sequence[Run]) -> list[Dependency]:
    """Hold a new run unless all of these are done. Store the rows, and call `await_runs`, along with it."""
    readiness = decide_readiness({each.name: each.status for each in needed})
    if readiness.step is not Step.GO:  # One that must fail learns of it from `tell_dependents` too.
        run.status, run.held_for, run.hold_note = RunStatus.PENDING, HeldFor.RUNS, readiness.why
    return [
        Dependency(run_id=run.id, needed_id=each.id, name=each.name, is_open=each.status != RunStatus.DONE)
        for each in needed
    ]


def await_runs(changes: Changes, needed: Iterable[Run], *, now: datetime) -> None:
    """Raise their versions: a pass that is finishing one has either committed, or starts afresh and knows."""
    ids = [it.id for it in needed if it.status != RunStatus.DONE]
    for run in Run.objects.filter(id__in=ids).locked() if ids else ():
        changes.update(run, is_awaited=True)
        if run.finished_at is not None:
            changes.update(run, due_at=now)
            changes.nudge(Task.PROCESS_RUN, run.id)


def tell_dependents(changes: Changes, finished: Run, *, now: datetime) -> None:
    """The pass over a run that has finished. It stays due until all that wait for it have been told."""
    untold = Dependency.objects.filter(needed=finished, is_open=True).order_by("id")
    batch = dict(untold.values_list("id", "run_id")[:BATCH_SIZE])
    held = Run.objects.filter(id__in=batch.values(), held_for=HeldFor.RUNS, status=RunStatus.PENDING)
    # In one order, since their parameter sweeps get locked.
    held = held.order_by("parameter_sweep_id", "member_num", "submitted_at")
    runs = list(held.select_related("project", "parameter_sweep"))
    statuses: defaultdict[UUID, dict[str, str]] = defaultdict(dict)
    dependencies = Dependency.objects.filter(run__in=runs).order_by("id")
    for run_id, name, status in dependencies.values_list("run_id", "name", "needed__status"):
        statuses[run_id][name] = status
    for run, moment in one_after_another(runs, now):
        _follow_needed(changes, run, statuses[run.id], moment)
    Dependency.objects.filter(id__in=batch).update(is_open=False)
    if len(batch) == BATCH_SIZE:
        changes.nudge(Task.PROCESS_RUN, finished.id)
    else:
        changes.update(finished, is_awaited=False, due_at=None)


def _follow_needed(changes: Changes, run: Run, statuses: Mapping[str, str], now: datetime) -> None:
    readiness = decide_readiness(statuses)
    if readiness.step is Step.FAIL:
        end_held(changes, run, RunReason.JOB_FAILED, readiness.why, now=now)
    elif readiness.step is Step.WAIT:
        changes.update(run, hold_note=readiness.why)
    elif run.parameter_sweep is None:
        release(changes, run, "the runs that it waited for are done", now=now)
    else:
        changes.update(run, held_for=HeldFor.TURN, hold_note=run.parameter_sweep.turn_note)
        wake_parameter_sweep(changes, run.parameter_sweep.id, now=now)


def _find_cycle(project: Project, after: Collection[str], by: Collection[str]) -> list[str]:
    """Walk from the new names to those that wait for them. Unless a name is reused, that is one step."""
    is_needed = Exists(Dependency.objects.filter(name=OuterRef("run__name")))
    edges = Dependency.objects.filter(
        Q(run__name__in=after) | is_needed, run__project=project, run__deleted_at=None
    )
    paths = {name: [name] for name in by}
    seen = set(by)
    while paths:
        found = edges.filter(name__in=paths).order_by("id").values_list("run__name", "name")
        paths = {name: [name, *paths[needed]] for name, needed in found if name not in seen}
        seen.update(paths)
        for name in after:
            if path := paths.get(name):
                return [path[-1], *path]
    return []
