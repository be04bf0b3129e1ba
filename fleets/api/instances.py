from typing import Annotated
from uuid import UUID

from django.db.models import Q, QuerySet
from pydantic import Field

from dstackd.core.access import visible_projects
from dstackd.core.api.paging import Moment, PageByCreation
from dstackd.core.api.routes import READERS, Call, ProjectCall, Routes
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body, Names
from dstackd.core.errors import NotFound
from dstackd.core.specs.scalars import Count
from fleets.api.guests import members_and_importers, within_reach
from fleets.api.presentation import present_instance
from fleets.api.replies import HealthChecksReply, HealthEventReply, InstanceReply
from fleets.models import Instance
from fleets.sharing import imported_fleet_ids

routes = Routes()


class ListInstancesBody(PageByCreation):
    project_names: Names | None = None
    fleet_ids: Annotated[list[UUID], Field(max_length=MAX_LIST_ITEMS)] | None = None
    only_active: bool = False
    include_imported: bool = False
    limit: Annotated[int, Field(ge=0, le=1000)] = 1000


class GetInstanceBody(Body):
    id: UUID


class HealthChecksBody(Body):
    fleet_name: str
    instance_num: Count
    after: Moment | None = None
    before: Moment | None = None
    limit: Count | None = None


@routes.server("instances/list")
def list_instances(call: Call, body: ListInstancesBody) -> list[InstanceReply]:
    """List a page of instances in the caller's projects, the latest first."""
    projects = visible_projects(call.user, body.project_names)
    imported = Q(fleet__in=imported_fleet_ids(projects) if body.include_imported else ())
    instances = Instance.objects.listed().filter(Q(project__in=projects) | imported)
    if body.only_active:
        instances = instances.existing()
    if body.fleet_ids is not None:
        instances = instances.filter(fleet__in=body.fleet_ids)
    return [present_instance(instance) for instance in body.of(_whole(instances), body.limit)]


@routes.project("instances/get", members_and_importers)
def get_instance(call: ProjectCall, body: GetInstanceBody) -> InstanceReply:
    """Get an instance of the project, or of a fleet that it imports."""
    for instance in _whole(Instance.objects.listed().filter(within_reach(call.access, "fleet"), id=body.id)):
        return present_instance(instance)
    raise NotFound(f"Instance '{body.id}' does not exist in project '{call.project}'.")


@routes.project("instances/get_instance_health_checks", READERS)
def get_health_checks(call: ProjectCall, body: HealthChecksBody) -> HealthChecksReply:
    """Get an instance's latest health check. Its events have the earlier ones."""
    instance = (
        call.project.instances.listed()
        .existing()
        .filter(fleet__name=body.fleet_name, number=body.instance_num)
        .first()
    )
    if instance is None:
        raise NotFound(f"Fleet '{body.fleet_name}' has no instance {body.instance_num}.")
    at = instance.told_at
    if (
        at is None
        or (body.after and at <= body.after)
        or (body.before and at >= body.before)
        or body.limit == 0
    ):
        return {"health_checks": []}
    events: list[HealthEventReply] = [
        {"timestamp": at, "status": instance.health, "message": problem} for problem in instance.problems
    ]
    return {"health_checks": [{"collected_at": at, "status": instance.health, "events": events}]}


def _whole(instances: QuerySet[Instance]) -> QuerySet[Instance]:
    return instances.select_related("project", "fleet").prefetch_related("claims")
