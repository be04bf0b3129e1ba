"""The local fleet: the machines that the server's own workers run on."""

import socket
from uuid import UUID, uuid4

from django.conf import settings

from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.errors import CannotStart
from dstackd.core.models import Project
from dstackd.core.private_files import read_or_create
from fleets.instances import add_instances, follow_requested_blocks
from fleets.models import Fleet, FleetKind, Instance
from fleets.specs.fleet import FleetSpec
from fleets.statuses import FleetStatus

LOCAL_FLEET_NAME = "local"


def local_machine_id() -> UUID:
    """Identifies the data folder, which holds the jobs' state. A host name can change, or be shared."""
    path = settings.DATA_DIR / "machine-id"
    try:
        return UUID(read_or_create(path, lambda: str(uuid4())))
    except ValueError:
        raise CannotStart(f"{path} is damaged. Restore it, or delete it to start a new instance.") from None


def join_local_fleet(project: Project, machine_id: UUID, *, blocks: int | None) -> Instance | None:
    """Return this machine's instance, creating it and the fleet if need be.

    No `blocks` means auto. With 0, an instance from an earlier start finishes its jobs and leaves.
    """
    with atomic_changes() as changes:
        lock_project(project)  # Workers start side by side.
        instance = Instance.objects.in_service().filter(local_machine_id=machine_id).locked().first()
        if instance is None:
            if blocks == 0:
                return None
            fleet = _local_fleet(changes, project)
            (instance,) = add_instances(
                changes, fleet, [{"local_machine_id": machine_id, "hostname": socket.gethostname()}]
            )
        changes.update(instance, requested_blocks=blocks, had_gpus=0)
        follow_requested_blocks(changes, instance)
    return instance


def _local_fleet(changes: Changes, project: Project) -> Fleet:
    fleet = project.fleets.existing().filter(name=LOCAL_FLEET_NAME).select_for_update(no_key=True).first()
    if fleet is not None and fleet.status == FleetStatus.TERMINATING:
        changes.transition(fleet, FleetStatus.TERMINATED, due_at=None)  # Its instances end by themselves.
    elif fleet is not None:
        return fleet
    configuration = {"name": LOCAL_FLEET_NAME, "nodes": "0..", "blocks": "auto", "idle_duration": "off"}
    spec = FleetSpec.model_validate({"configuration": configuration, "profile": {}}).model_dump(mode="json")
    fleet = changes.create(Fleet(project=project, name=LOCAL_FLEET_NAME, kind=FleetKind.LOCAL, spec=spec))
    changes.record("Fleet created", fleet)
    return fleet
