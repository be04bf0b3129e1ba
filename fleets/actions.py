from collections.abc import Callable, Collection, Sequence

from django.db import IntegrityError
from django.utils import timezone

from dstackd.core.access import require_global_admin
from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.encryption import encrypt
from dstackd.core.errors import AlreadyExists, NotFound, Refused
from dstackd.core.models import Project, User
from dstackd.core.names import generate_name
from dstackd.core.nudges import Task
from dstackd.core.policies.rulings import under_policies
from dstackd.core.text import quoted
from fleets.admission import AdmittedFleet, admit_fleet
from fleets.cloud.upkeep import follow_terms
from fleets.decisions.blocks import why_not_equal
from fleets.decisions.terminations import Termination
from fleets.instances import add_instances, begin_termination, follow_requested_blocks
from fleets.link.leases import revoke_lease
from fleets.lookups import find_named
from fleets.models import Fleet, FleetKind, Instance
from fleets.specs.fleet import FleetSpec, Placement
from fleets.ssh.hosts import ListedHost
from fleets.statuses import FleetStatus, Health, InstanceStatus


def plan_fleet(
    project: Project, spec: FleetSpec, user: User, *, edited: Sequence[str] | None = None
) -> AdmittedFleet:
    """What applying would store. It asks the policies: hold no transaction.

    For a spec that is a stored one but for some fields, `edited` names those.
    """
    with under_policies("fleet", spec, project, user, edited=edited) as ruled:
        return admit_fleet(ruled, project)


def apply_fleet(
    project: Project,
    spec: FleetSpec,
    *,
    was_planned: Callable[[Fleet], bool],
    actor: User,
    edited: Sequence[str] | None = None,
) -> Fleet:
    """Create the fleet, or update it in place if it is still as the plan saw it."""
    admitted = plan_fleet(project, spec, actor, edited=edited)
    try:
        with atomic_changes(actor) as changes:
            lock_project(project)
            fleets = project.fleets.listed().existing()
            name = admitted.spec.configuration.name or generate_name(fleets)
            configuration = admitted.spec.configuration.model_copy(update={"name": name})
            fields = {
                "spec": admitted.spec.model_copy(update={"configuration": configuration}).model_dump(
                    mode="json"
                ),
                "is_cluster": configuration.placement is Placement.CLUSTER,
            }
            fleet = fleets.filter(name=name).locked().first()
            if fleet is None:
                fleet = changes.create(Fleet(project=project, name=name, kind=admitted.kind, **fields))
                changes.record("Fleet created", fleet)
            else:
                _check_updatable(fleet, admitted, was_planned)
                changes.update(fleet, **fields)
                changes.record("Fleet updated", fleet)
                fleet.instances.hide_failed()
            if fleet.kind == FleetKind.CLOUD:
                follow_terms(changes, fleet, now=timezone.now())
                changes.nudge(Task.PROCESS_FLEET, fleet.id)
            else:
                _follow_hosts(changes, fleet, admitted.hosts)
            changes.nudge(Task.PROCESS_DOMAIN, project.id)
            return fleet
    except IntegrityError:
        raise AlreadyExists(
            "One of the hosts has just joined another fleet. A host can be in only one."
        ) from None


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
        instances = list(fleet.instances.filter(is_shown=True, number__in=numbers).locked())
        if missing := set(numbers) - {instance.number for instance in instances}:
            raise NotFound(f"Fleet '{fleet}' has no instance {min(missing)}.")
        _terminate(changes, [row for row in instances if not row.termination_reason])
        for failed in (row for row in instances if row.status == InstanceStatus.TERMINATED):
            changes.update(failed, is_shown=False)


def refuse_while_it_has_fleets(project: Project, **_: object) -> None:
    if names := project.fleets.listed().existing().values_list("name", flat=True):
        raise Refused(f"Project '{project}' still has the fleets {quoted(names)}. Delete them first.")


def why_not_updatable(fleet: Fleet, admitted: AdmittedFleet) -> str | None:
    if fleet.status != FleetStatus.ACTIVE:
        return f"Fleet '{fleet}' is being deleted. Wait until it is gone, or use another name."
    if fleet.kind != admitted.kind:
        return (
            f"Fleet '{fleet}' cannot change between `nodes` and `ssh_config`. Delete it, or use another name."
        )
    is_cluster = admitted.spec.configuration.placement is Placement.CLUSTER
    if (
        fleet.kind == FleetKind.CLOUD
        and is_cluster != fleet.is_cluster
        and fleet.instances.in_service().exists()
    ):
        return f"Fleet '{fleet}' has instances, so its `placement` cannot change. Delete them first."
    return None


def _check_updatable(fleet: Fleet, admitted: AdmittedFleet, was_planned: Callable[[Fleet], bool]) -> None:
    if why := why_not_updatable(fleet, admitted):
        raise Refused(why)
    if not was_planned(fleet):
        raise AlreadyExists(f"Fleet '{fleet}' is not as the plan saw it. Plan again, or use another name.")


def _follow_hosts(changes: Changes, fleet: Fleet, hosts: Sequence[ListedHost]) -> None:
    """Hosts that stay listed keep their instances, and those their jobs."""
    instances = {row.address: row for row in Instance.objects.in_service().filter(fleet_id=fleet.id).locked()}
    added = []
    for host in hosts:
        fields = {
            "hostname": host.route.host.hostname,
            "address": host.address,
            "encrypted_route": encrypt(host.route.model_dump_json()),
            "network": host.network,
            "requested_blocks": host.blocks,
        }
        if host.address not in instances or _changes_user(instances[host.address], host):
            added.append(fields)
            continue
        instance = instances.pop(host.address)
        if (offer := instance.offer) and (why := why_not_equal(len(offer.hardware.gpus), host.blocks)):
            raise Refused(f"Host {host.address} cannot change. {why}")
        is_well = offer is not None and not instance.status_message and instance.health != Health.FAILURE
        if not is_well or (instance.route, instance.network) != (host.route, host.network):
            revoke_lease(instance)
            changes.wake_leases()
        changes.update(instance, **fields)
        follow_requested_blocks(changes, instance)
    add_instances(changes, fleet, added)
    _terminate(changes, list(instances.values()))


def _changes_user(instance: Instance, host: ListedHost) -> bool:
    """The agent lives in its user's home, so under another user the host is another instance."""
    return instance.offer is not None and instance.route.host.user != host.route.host.user


def _lock_fleets(project: Project, names: Collection[str], actor: User) -> list[Fleet]:
    fleets = find_named(project.fleets.listed().existing().locked(), project, names)
    if any(fleet.kind == FleetKind.LOCAL for fleet in fleets):
        require_global_admin(actor)
    return fleets


def _terminate(changes: Changes, instances: Sequence[Instance]) -> None:
    if busy := [row.name for row in instances if row.status == InstanceStatus.BUSY or row.held_for]:
        raise Refused(f"Jobs are running on {quoted(sorted(busy))}. Stop their runs first.")
    for instance in instances:
        begin_termination(changes, instance, Termination.BY_USER, now=timezone.now())
