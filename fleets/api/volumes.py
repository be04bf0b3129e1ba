from datetime import datetime
from typing import Annotated
from uuid import UUID

from django.db.models import Prefetch, QuerySet
from django.utils import timezone
from pydantic import Field
from typing_extensions import TypedDict

from backends.types import BackendType
from dstackd.core.access import visible_projects
from dstackd.core.api.paging import PageByCreation
from dstackd.core.api.routes import READERS, Call, ProjectCall, Routes
from dstackd.core.api.wire import Body, Json, Names
from dstackd.core.specs.schemas import holding
from dstackd.core.text import without_markup
from fleets.lookups import find_named
from fleets.models import Instance
from fleets.models.volumes import Attachment, Mounting, Volume
from fleets.specs.volume import VolumeConfiguration
from fleets.statuses import VolumeStatus
from fleets.volumes import actions

HOURS_IN_MONTH = 30 * 24  # The client takes a volume's price to be for such a month.

routes = Routes()


class ListVolumesBody(PageByCreation):
    project_name: str | None = None
    only_active: bool = False
    limit: Annotated[int, Field(ge=0, le=100)] = 100


class GetVolumeBody(Body):
    name: str


class CreateVolumeBody(Body):
    configuration: VolumeConfiguration


class DeleteVolumesBody(Body):
    names: Names


class VolumeDiskReply(TypedDict):
    backend: Annotated[str, holding(BackendType)]
    volume_id: str
    size_gb: int | None
    availability_zone: str | None
    price: float | None
    """In dollars a month."""


class VolumeInstanceReply(TypedDict):
    name: str
    fleet_name: str
    instance_num: int
    instance_id: str | None
    """The provider's."""


class DeviceReply(TypedDict):
    device_name: str


class AttachmentReply(TypedDict):
    instance: VolumeInstanceReply
    attachment_data: DeviceReply | None


class VolumeReply(TypedDict):
    id: UUID
    name: str
    user: str
    project_name: str
    configuration: Annotated[Json, holding(VolumeConfiguration)]
    external: bool
    """Its disk was there before, and is never deleted."""
    created_at: datetime
    last_processed_at: datetime
    status: Annotated[str, holding(VolumeStatus)]
    status_message: str | None
    deleted: bool
    deleted_at: datetime | None
    volume_id: str | None
    provisioning_data: VolumeDiskReply | None
    cost: float
    attachments: list[AttachmentReply]


@routes.server("volumes/list")
def list_volumes(call: Call, body: ListVolumesBody) -> list[VolumeReply]:
    """List a page of volumes in the caller's projects, the latest first."""
    projects = visible_projects(call.user, [body.project_name] if body.project_name else None)
    volumes = Volume.objects.existing() if body.only_active else Volume.objects.all()
    return [_present(volume) for volume in body.of(_whole(volumes.filter(project__in=projects)), body.limit)]


@routes.project("volumes/list", READERS)
def list_project_volumes(call: ProjectCall) -> list[VolumeReply]:
    """List the project's volumes."""
    return [_present(volume) for volume in _whole(call.project.volumes.existing().order_by("created_at"))]


@routes.project("volumes/get", READERS)
def get_volume(call: ProjectCall, body: GetVolumeBody) -> VolumeReply:
    """Get a volume."""
    (volume,) = find_named(_whole(call.project.volumes.existing()), call.project, [body.name])
    return _present(volume)


@routes.project("volumes/create")
def create_volume(call: ProjectCall, body: CreateVolumeBody) -> VolumeReply:
    """Create a volume, or register a disk that exists."""
    return _present(actions.create_volume(call.project, body.configuration, actor=call.user))


@routes.project("volumes/delete")
def delete_volumes(call: ProjectCall, body: DeleteVolumesBody) -> None:
    """Delete volumes."""
    actions.delete_volumes(call.project, body.names, actor=call.user)


def _whole(volumes: QuerySet[Volume]) -> QuerySet[Volume]:
    return volumes.select_related(
        "project", "account", "user", "attachment__instance__fleet"
    ).prefetch_related(
        Prefetch("mountings", Mounting.objects.select_related("instance__fleet").order_by("id"))
    )


def _present(volume: Volume) -> VolumeReply:
    attachment: Attachment | None = getattr(volume, "attachment", None)
    mountings: list[AttachmentReply] = [
        {"instance": _present_instance(it.instance, None), "attachment_data": None}
        for it in volume.mountings.all()
    ]
    is_leaving = volume.is_deleting and volume.deleted_at is None
    message = f"Being deleted. {volume.status_message}".strip() if is_leaving else volume.status_message
    return {
        "id": volume.id,
        "name": volume.name,
        "user": volume.user.name,
        "project_name": volume.project.name,
        # The client compares this with its file, and deletes the volume if they differ.
        "configuration": volume.given_spec or volume.spec,
        "external": volume.is_external,
        "created_at": volume.created_at,
        "last_processed_at": volume.processed_at,
        "status": volume.status,
        "status_message": without_markup(message) or None,
        "deleted": volume.deleted_at is not None,
        "deleted_at": volume.deleted_at,
        "volume_id": volume.disk_id or None,
        "provisioning_data": _present_disk(volume) if volume.disk_id else None,
        "cost": volume.cost(timezone.now()),
        "attachments": [_present_attachment(attachment)] if attachment else mountings,
    }


def _present_disk(volume: Volume) -> VolumeDiskReply:
    return {
        "backend": volume.account.name,
        "volume_id": volume.disk_id,
        "size_gb": volume.size_gb,
        "availability_zone": volume.zone or None,
        "price": volume.price and round(volume.price * HOURS_IN_MONTH, 4),
    }


def _present_attachment(attachment: Attachment) -> AttachmentReply:
    machine_id = attachment.volume.machine_id if attachment.devices else None
    return {
        "instance": _present_instance(attachment.instance, machine_id),
        "attachment_data": {"device_name": attachment.devices[0]} if attachment.devices else None,
    }


def _present_instance(instance: Instance, machine_id: str | None) -> VolumeInstanceReply:
    return {
        "name": instance.name,
        "fleet_name": instance.fleet.name,
        "instance_num": instance.number,
        "instance_id": machine_id,
    }
