"""Taking hosts out of use, and back. A drain only marks allocations: their owners' loops do the moving."""

from collections.abc import Collection, Sequence
from datetime import datetime
from uuid import UUID

from django.utils import timezone

from dstackd.core.access import require_global_admin
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from dstackd.core.nudges import Task
from dstackd.core.text import as_sentences, quoted, storable
from fleets.decisions.cordons import StartFailure, why_spared, why_suspect
from fleets.instances import note_drained
from fleets.lookups import find_instances
from fleets.models import Allocation, Instance
from fleets.models.machines import InstanceQuerySet
from fleets.statuses import READY_STATUSES, Drain, InstanceStatus

MAX_REASON_LENGTH = 200
MAX_CAUSES_SHOWN = 3


def cordon_hosts(project: Project, instance_ids: Collection[UUID], reason: str, *, actor: User) -> None:
    """All of them or none. One that is cordoned already takes the new reason, and its drain goes on."""
    with atomic_changes(actor) as changes:
        _cordon_all(changes, _lock_hosts(project, instance_ids, actor), reason)


def drain_hosts(
    project: Project, instance_ids: Collection[UUID], reason: str, drain: Drain, *, actor: User
) -> None:
    """Cordon them, and have what can move leave."""
    with atomic_changes(actor) as changes:
        hosts = _lock_hosts(project, instance_ids, actor)
        _cordon_all(changes, hosts, reason)
        marked = _mark_allocations(changes, hosts, drain)
        for host in hosts:
            if host.id in marked or not host.has_drain:
                changes.update(host, has_drain=True)
                changes.record("Instance is draining" + ", of every job" * (drain is Drain.ALL), host)
                if host.status != InstanceStatus.BUSY:
                    note_drained(changes, host)


def uncordon_hosts(project: Project, instance_ids: Collection[UUID], *, actor: User) -> None:
    """It also ends their drains. What has been told to stop still does."""
    with atomic_changes(actor) as changes:
        hosts = [host for host in _lock_hosts(project, instance_ids, actor) if host.cordoned_at]
        _mark_allocations(changes, hosts, None)
        for host in hosts:
            changes.update(host, cordoned_at=None, cordon_reason="", has_drain=False)
            changes.update(host, excused_at=timezone.now())
            changes.record("Instance is uncordoned", host)
            changes.nudge(Task.PROCESS_DOMAIN, project.id)
            _wake_fleet(changes, host)


def cordon_if_suspect(
    changes: Changes, host: Instance, failures: Sequence[StartFailure], *, now: datetime
) -> None:
    """The host's fleet must be locked, and then the host: two suspects must not each count on the other."""
    if host.cordoned_at or host.held_for or host.status not in READY_STATUSES:
        return
    if (reason := why_suspect(failures)) is None:
        return
    causes = as_sentences(*[*dict.fromkeys(failure.message for failure in failures)][:MAX_CAUSES_SHOWN])
    others = list(
        Instance.objects.filter(fleet_id=host.fleet_id, status__in=READY_STATUSES).exclude(id=host.id)
    )
    if spared := why_spared(
        hosts=len(others) + 1,
        cordoned=sum(other.cordoned_at is not None for other in others),
        usable_others=sum(other.trouble is None for other in others),
    ):
        changes.update(host, excused_at=now)  # So that the event comes again only with new failures.
        changes.record(f"Instance is not cordoned, as {spared}, though {reason}. {causes}", host)
    else:
        _cordon(changes, host, reason, now)
        changes.record(f"Instance is cordoned by the server: {reason}. {causes}", host)


def find_hosts(project: Project, instance_ids: Collection[UUID]) -> list[Instance]:
    return _all_of(project.instances.all(), project, instance_ids)


def _lock_hosts(project: Project, instance_ids: Collection[UUID], actor: User) -> list[Instance]:
    hosts = _all_of(project.instances.locked(), project, instance_ids)
    if any(host.local_machine_id for host in hosts):
        require_global_admin(actor)
    return hosts


def _all_of(instances: InstanceQuerySet, project: Project, instance_ids: Collection[UUID]) -> list[Instance]:
    hosts = find_instances(instances, project, instance_ids)
    if leaving := sorted(host.name for host in hosts if host.termination_reason):
        raise Refused(f"Instance {quoted(leaving)} is being terminated. Leave it out.")
    return hosts


def _cordon_all(changes: Changes, hosts: Sequence[Instance], reason: str) -> None:
    reason = storable(" ".join(reason.split()))
    if not 0 < len(reason) <= MAX_REASON_LENGTH:
        raise Refused(f"Give a reason of 1 to {MAX_REASON_LENGTH} characters. Waiting runs show it.")
    # Its run has left the queue for it, and would fail.
    if held := sorted(host.name for host in hosts if host.held_for):
        raise Refused(
            f"Instance {quoted(held)} is held for a run that is starting. Wait until that is placed."
        )
    for host in hosts:
        if host.cordon_reason != reason:
            _cordon(changes, host, reason, timezone.now())
            changes.record(f"Instance is cordoned: {reason}", host)


def _cordon(changes: Changes, host: Instance, reason: str, now: datetime) -> None:
    changes.update(host, cordoned_at=host.cordoned_at or now, cordon_reason=reason)
    _wake_fleet(changes, host)


def _mark_allocations(changes: Changes, hosts: Sequence[Instance], drain: Drain | None) -> set[UUID]:
    """Return the hosts on which a mark has changed. Being cordoned, they get no new ones to mark."""
    held = Allocation.objects.filter(instance__in=hosts, released_at=None).exclude(drain=drain or "")
    rows = held.order_by("id").select_for_update(no_key=True).values_list("owner_id", "instance_id")
    marked = set()
    for owner_id, instance_id in rows:
        changes.nudge(Task.PROCESS_RUN, owner_id)
        marked.add(instance_id)
    held.update(drain=drain or "")
    return marked


def _wake_fleet(changes: Changes, host: Instance) -> None:
    if host.is_cloud:
        changes.nudge(Task.PROCESS_FLEET, host.fleet_id)
