from typing import Annotated, NoReturn
from uuid import UUID

from django.db.models import Prefetch, QuerySet
from pydantic import Field

from dstackd.core.access import visible_projects
from dstackd.core.api.paging import PageByCreation
from dstackd.core.api.routes import Call, ProjectCall, Routes
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body, Json, Names
from dstackd.core.errors import NotFound, Refused
from dstackd.core.specs.scalars import Count
from fleets import actions
from fleets.api.presentation import present_fleet
from fleets.models import Fleet, Instance
from fleets.specs.fleet import FleetSpec

routes = Routes()


class ListProjectFleetsBody(Body):
    include_imported: bool = False  # No fleet is shared between projects, so it changes nothing.


class ListFleetsBody(ListProjectFleetsBody, PageByCreation):
    project_name: str | None = None
    only_active: bool = False
    limit: Annotated[int, Field(ge=0, le=100)] = 100


class GetFleetBody(Body):
    name: str | None = None
    id: UUID | None = None


class FleetPlanBody(Body):
    spec: FleetSpec


class DeleteFleetsBody(Body):
    names: Names


class DeleteInstancesBody(Body):
    name: str
    instance_nums: Annotated[list[Count], Field(max_length=MAX_LIST_ITEMS)]


@routes.server("fleets/list")
def list_fleets(call: Call, body: ListFleetsBody) -> list[Json]:
    projects = visible_projects(call.user, [body.project_name] if body.project_name else None)
    fleets = Fleet.objects.existing() if body.only_active else Fleet.objects.all()
    return [
        present_fleet(fleet) for fleet in body.of(_whole(fleets.filter(project__in=projects)), body.limit)
    ]


@routes.project("fleets/list")
def list_project_fleets(call: ProjectCall, body: ListProjectFleetsBody) -> list[Json]:
    return [present_fleet(fleet) for fleet in _whole(call.project.fleets.existing().order_by("created_at"))]


@routes.project("fleets/get")
def get_fleet(call: ProjectCall, body: GetFleetBody) -> Json:
    if body.id is None and body.name is None:
        raise Refused("Give the fleet's `name` or `id`.")
    fleets = call.project.fleets
    for fleet in _whole(fleets.filter(id=body.id) if body.id else fleets.existing().filter(name=body.name)):
        return present_fleet(fleet)
    raise NotFound(f"Fleet '{body.id or body.name}' does not exist in project '{call.project}'.")


@routes.project("fleets/get_plan")
def plan_fleet(call: ProjectCall, body: FleetPlanBody) -> NoReturn:
    field = "ssh_config" if body.spec.configuration.ssh_config else "nodes"
    raise Refused(f"Fleets with `{field}` are not supported. This server runs jobs on its local fleet.")


@routes.project("fleets/delete")
def delete_fleets(call: ProjectCall, body: DeleteFleetsBody) -> None:
    actions.delete_fleets(call.project, body.names, actor=call.user)


@routes.project("fleets/delete_instances")
def delete_instances(call: ProjectCall, body: DeleteInstancesBody) -> None:
    actions.delete_instances(call.project, body.name, body.instance_nums, actor=call.user)


def _whole(fleets: QuerySet[Fleet]) -> QuerySet[Fleet]:
    instances = (
        Instance.objects.existing().select_related("project").prefetch_related("claims").order_by("number")
    )
    return fleets.select_related("project").prefetch_related(Prefetch("instances", instances))
