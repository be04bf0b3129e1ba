from collections.abc import Collection, Sequence

from django.utils import timezone

from dstackd.core.access import require_global_admin
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.errors import NotFound, Refused
from dstackd.core.models import Project, User
from dstackd.core.nudges import Task
from dstackd.core.text import quoted
from fleets.instances import begin_termination
from fleets.models import Fleet, FleetKind, Instance
from fleets.statuses import FleetStatus, InstanceStatus


def delete_fleets(project: Project, names: Collection[str], *, actor: User) -> None:
    """Delete all of them or none."""
    with atomic_changes(actor) as changes:
        for fleet in _lock_fleets(project, names, actor):
            _terminate(changes, list(fleet.instances.in_service().locked()))
            if fleet.status == FleetStatus.ACTIVE:
                changes.transition(fleet, FleetStatus.TERMINATING, due_at=timezone.now())
                changes.nudge(Task.PROCESS_FLEET, fleet.id)


def delete_instances(project: Project, fleet_name: str, numbers: Collection[int], *, actor: User) -> None:
    with atomic_changes(actor) as changes:
        (fleet,) = _lock_fleets(project, [fleet_name], actor)
        instances = list(fleet.instances.existing().filter(number__in=numbers).locked())
        if missing := set(numbers) - {instance.number for instance in instances}:
            raise NotFound(f"Fleet '{fleet}' has no instance {min(missing)}.")
        _terminate(changes, [row for row in instances if row.status != InstanceStatus.TERMINATING])


def refuse_while_it_has_fleets(project: Project, **_: object) -> None:
    if names := project.fleets.existing().values_list("name", flat=True):
        raise Refused(f"Project '{project}' still has the fleets {quoted(names)}. Delete them first.")


def _lock_fleets(project: Project, names: Collection[str], actor: User) -> list[Fleet]:
    fleets = list(
        project.fleets.existing().filter(name__in=names).order_by("id").select_for_update(no_key=True)
    )
    if missing := set(names) - {fleet.name for fleet in fleets}:
        raise NotFound(f"Fleet {quoted(sorted(missing))} does not exist in project '{project}'.")
    if any(fleet.kind == FleetKind.LOCAL for fleet in fleets):
        require_global_admin(actor)
    return fleets


def _terminate(changes: Changes, instances: Sequence[Instance]) -> None:
    if busy := [instance.name for instance in instances if instance.status == InstanceStatus.BUSY]:
        raise Refused(f"Jobs are running on {quoted(sorted(busy))}. Stop their runs first.")
    for instance in instances:
        begin_termination(changes, instance, "terminated_by_user", now=timezone.now())
