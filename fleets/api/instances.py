from typing import Annotated
from uuid import UUID

from django.db.models import QuerySet
from pydantic import Field

from dstackd.core.access import visible_projects
from dstackd.core.api.paging import PageByCreation
from dstackd.core.api.routes import Call, ProjectCall, Routes
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body, Json, Names
from dstackd.core.errors import NotFound
from fleets.api.presentation import present_instance
from fleets.models import Instance

routes = Routes()


class ListInstancesBody(PageByCreation):
    project_names: Names | None = None
    fleet_ids: Annotated[list[UUID], Field(max_length=MAX_LIST_ITEMS)] | None = None
    only_active: bool = False
    include_imported: bool = False
    limit: Annotated[int, Field(ge=0, le=1000)] = 1000


class GetInstanceBody(Body):
    id: UUID


@routes.server("instances/list")
def list_instances(call: Call, body: ListInstancesBody) -> list[Json]:
    instances = Instance.objects.filter(project__in=visible_projects(call.user, body.project_names))
    if body.only_active:
        instances = instances.existing()
    if body.fleet_ids is not None:
        instances = instances.filter(fleet__in=body.fleet_ids)
    return [present_instance(instance) for instance in body.of(_whole(instances), body.limit)]


@routes.project("instances/get")
def get_instance(call: ProjectCall, body: GetInstanceBody) -> Json:
    for instance in _whole(call.project.instances.filter(id=body.id)):
        return present_instance(instance)
    raise NotFound(f"Instance '{body.id}' does not exist in project '{call.project}'.")


def _whole(instances: QuerySet[Instance]) -> QuerySet[Instance]:
    return instances.select_related("project", "fleet").prefetch_related("claims")
