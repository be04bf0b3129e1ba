from typing import Annotated

from django.db.models import QuerySet
from django.utils import timezone
from pydantic import Field

from dstackd.core.access import visible_projects
from dstackd.core.api.paging import PageByCreation
from dstackd.core.api.routes import READERS, Call, ProjectCall, Routes
from dstackd.core.api.wire import Body, Json, Names
from dstackd.core.errors import NotFound
from dstackd.core.text import without_markup
from fleets.models.volumes import Attachment, Volume
from fleets.specs.volume import VolumeConfiguration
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


@routes.server("volumes/list")
def list_volumes(call: Call, body: ListVolumesBody) -> list[Json]:
    projects = visible_projects(call.user, [body.project_name] if body.project_name else None)
    volumes = Volume.objects.existing() if body.only_active else Volume.objects.all()
    return [_present(volume) for volume in body.of(_whole(volumes.filter(project__in=projects)), body.limit)]


@routes.project("volumes/list", READERS)
def list_project_volumes(call: ProjectCall) -> list[Json]:
    return [_present(volume) for volume in _whole(call.project.volumes.existing().order_by("created_at"))]


@routes.project("volumes/get", READERS)
def get_volume(call: ProjectCall, body: GetVolumeBody) -> Json:
    for volume in _whole(call.project.volumes.existing().filter(name=body.name)):
        return _present(volume)
    raise NotFound(f"Volume '{body.name}' does not exist in project '{call.project}'.")


@routes.project("volumes/create")
def create_volume(call: ProjectCall, body: CreateVolumeBody) -> Json:
    return _present(actions.create_volume(call.project, body.configuration, actor=call.user))


@routes.project("volumes/delete")
def delete_volumes(call: ProjectCall, body: DeleteVolumesBody) -> None:
    actions.delete_volumes(call.project, body.names, actor=call.user)


def _whole(volumes: QuerySet[Volume]) -> QuerySet[Volume]:
    return volumes.select_related("project", "account", "user", "attachment__instance__fleet")


def _present(volume: Volume) -> Json:
    attachment: Attachment | None = getattr(volume, "attachment", None)
    is_leaving = volume.is_deleting and volume.deleted_at is None
    message = f"Being deleted. {volume.status_message}".strip() if is_leaving else volume.status_message
    return {
        "id": volume.id,
        "name": volume.name,
        "user": volume.user.name,
        "project_name": volume.project.name,
        "configuration": volume.spec,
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
        "attachments": [_present_attachment(attachment)] if attachment else [],
    }


def _present_disk(volume: Volume) -> Json:
    return {
        "backend": volume.account.name,
        "volume_id": volume.disk_id,
        "size_gb": volume.size_gb,
        "availability_zone": volume.zone,
        "price": volume.price and round(volume.price * HOURS_IN_MONTH, 4),
    }


def _present_attachment(attachment: Attachment) -> Json:
    instance = attachment.instance
    return {
        "instance": {
            "name": instance.name,
            "fleet_name": instance.fleet.name,
            "instance_num": instance.number,
            "instance_id": attachment.volume.machine_id if attachment.devices else None,
        },
        "attachment_data": {"device_name": attachment.devices[0]} if attachment.devices else None,
    }
