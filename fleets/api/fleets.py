from itertools import islice
from typing import Annotated
from uuid import UUID

from django.db.models import Prefetch, Q, QuerySet
from django.utils import timezone
from pydantic import ConfigDict, Field

from backends.wire import DEFAULT_MAX_OFFERS, present_offer
from dstackd.core.access import visible_projects
from dstackd.core.api.paging import PageByCreation
from dstackd.core.api.routes import READERS, Call, ProjectCall, Routes
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body, Names
from dstackd.core.concealing import as_listed_to
from dstackd.core.errors import AlreadyExists, NotFound, Refused
from dstackd.core.models import ProjectRole
from dstackd.core.specs.scalars import Count
from fleets import actions, hosts
from fleets.admission import AdmittedFleet
from fleets.api.guests import members_and_importers, within_reach
from fleets.api.presentation import current_spec, present_fleet, present_imported_fleet, present_spec
from fleets.api.replies import FleetOffers, FleetPlanReply, FleetReply
from fleets.cloud.clusters import load_cluster
from fleets.cloud.market import load_market
from fleets.decisions.requisitions import Terms
from fleets.models import Fleet, FleetKind, Instance
from fleets.sharing import imported_fleet_ids
from fleets.specs.fleet import FleetSpec
from fleets.specs.sizes import MAX_NODES
from fleets.specs.ssh import HostOrHostname
from fleets.ssh.hosts import address_of

routes = Routes()


class ListProjectFleetsBody(Body):
    include_imported: bool = False


class ListFleetsBody(ListProjectFleetsBody, PageByCreation):
    project_name: str | None = None
    only_active: bool = False
    limit: Annotated[int, Field(ge=0, le=100)] = 100


class GetFleetBody(Body):
    name: str | None = None
    id: UUID | None = None


class FleetPlanBody(Body):
    spec: FleetSpec


class PlannedFleet(Body):
    """The client sends back the whole fleet that the plan showed it."""

    model_config = ConfigDict(extra="ignore")

    id: UUID
    spec: FleetSpec


class FleetPlanInput(FleetPlanBody):
    current_resource: PlannedFleet | None = None


class ApplyFleetBody(Body):
    plan: FleetPlanInput
    force: bool = False


class AddHostsBody(Body):
    name: str
    hosts: Annotated[list[HostOrHostname], Field(min_length=1, max_length=MAX_NODES)]


class DeleteFleetsBody(Body):
    names: Names


class DeleteInstancesBody(Body):
    name: str
    instance_nums: Annotated[list[Count], Field(max_length=MAX_LIST_ITEMS)]


@routes.server("fleets/list")
def list_fleets(call: Call, body: ListFleetsBody) -> list[FleetReply]:
    """List a page of fleets in the caller's projects, the latest first."""
    projects = visible_projects(call.user, [body.project_name] if body.project_name else None)
    fleets = Fleet.objects.existing() if body.only_active else Fleet.objects.all()
    imported = Q(id__in=imported_fleet_ids(projects) if body.include_imported else ())
    page = body.of(_whole(fleets.listed().filter(Q(project__in=projects) | imported)), body.limit)
    own_ids = set(visible_projects(call.user).values_list("id", flat=True))
    return as_listed_to(call.user, [_present(call, it, is_own=it.project_id in own_ids) for it in page])


@routes.project("fleets/list", READERS)
def list_project_fleets(call: ProjectCall, body: ListProjectFleetsBody) -> list[FleetReply]:
    """List the project's fleets, and with `include_imported` those that others share with it."""
    imported = Q(id__in=imported_fleet_ids([call.project.id]) if body.include_imported else ())
    fleets = Fleet.objects.listed().existing().filter(Q(project=call.project) | imported)
    return [
        _present(call, fleet, is_own=fleet.project_id == call.project.id)
        for fleet in _whole(fleets.order_by("created_at"))
    ]


@routes.project("fleets/get", members_and_importers)
def get_fleet(call: ProjectCall, body: GetFleetBody) -> FleetReply:
    """Get a fleet with its instances, by `name` or `id`. An `id` also finds one that the project imports."""
    if body.id is None and body.name is None:
        raise Refused("Give the fleet's `name` or `id`.")
    fleets = Fleet.objects.listed().filter(within_reach(call.access, "id"))
    named = fleets.existing().filter(project=call.project, name=body.name)
    for fleet in _whole(fleets.filter(id=body.id) if body.id else named):
        is_own = fleet.project_id == call.project.id and call.access.has(ProjectRole.VIEWER)
        return _present(call, fleet, is_own=is_own)
    raise NotFound(f"Fleet '{body.id or body.name}' does not exist in project '{call.project}'.")


@routes.project("fleets/get_plan")
def plan_fleet(call: ProjectCall, body: FleetPlanBody) -> FleetPlanReply:
    """Show what applying a spec would do. Changes nothing."""
    admitted, version = actions.plan_fleet(call.project, body.spec, call.user), call.client_version
    current = _whole(
        call.project.fleets.listed().existing().filter(name=admitted.spec.configuration.name or "")
    ).first()
    is_update = current is not None and actions.why_not_updatable(current, admitted) is None
    return {
        "project_name": call.project.name,
        "user": call.user.name,
        "spec": present_spec(body.spec, version),  # With the caller's own keys: the client applies this one.
        "effective_spec": present_spec(admitted.spec, version),
        "current_resource": present_fleet(current, version) if current else None,
        **_present_offers(call, admitted, current if is_update else None),
        "action": "update" if is_update else "create",
    }


@routes.project("fleets/apply")
def apply_fleet(call: ProjectCall, body: ApplyFleetBody) -> FleetReply:
    """Create a fleet. To update one, send the plan's `current_resource`, or `force`."""
    seen = body.plan.current_resource

    def was_planned(fleet: Fleet) -> bool:
        if body.force or seen is None or seen.id != fleet.id:
            return body.force
        if fleet.kind == FleetKind.CLOUD:
            return (
                Terms.of(seen.spec) == Terms.of(current_spec(fleet))
                if seen.spec.configuration.nodes
                else False
            )
        return _listed_addresses(seen.spec) == _listed_addresses(current_spec(fleet))

    fleet = actions.apply_fleet(call.project, body.plan.spec, was_planned=was_planned, actor=call.user)
    return _present_afresh(call, fleet)


@routes.project("fleets/create")
def create_fleet(call: ProjectCall, body: FleetPlanBody) -> FleetReply:
    """Create a fleet, as older clients can. `fleets/apply` does that too."""

    def refuse(fleet: Fleet) -> bool:
        raise AlreadyExists(f"Fleet '{fleet}' exists already. Use another name, or `fleets/apply`.")

    fleet = actions.apply_fleet(call.project, body.spec, was_planned=refuse, actor=call.user)
    return _present_afresh(call, fleet)


@routes.project("fleets/add_hosts")
def add_hosts(call: ProjectCall, body: AddHostsBody) -> FleetReply:
    """Add hosts to an SSH fleet. Only a project's admin may add one without its own `ssh_key`."""
    return _present_afresh(call, hosts.add_hosts(call.project, body.name, body.hosts, actor=call.user))


@routes.project("fleets/remove_hosts")
def remove_hosts(call: ProjectCall, body: DeleteInstancesBody) -> FleetReply:
    """Remove hosts from an SSH fleet and from its spec."""
    fleet = hosts.remove_hosts(call.project, body.name, body.instance_nums, actor=call.user)
    return _present_afresh(call, fleet)


@routes.project("fleets/delete")
def delete_fleets(call: ProjectCall, body: DeleteFleetsBody) -> None:
    """Delete fleets, with their instances."""
    actions.delete_fleets(call.project, body.names, actor=call.user)


@routes.project("fleets/delete_instances")
def delete_instances(call: ProjectCall, body: DeleteInstancesBody) -> None:
    """Delete some of a fleet's instances."""
    actions.delete_instances(call.project, body.name, body.instance_nums, actor=call.user)


def _present(call: Call, fleet: Fleet, *, is_own: bool) -> FleetReply:
    return (present_fleet if is_own else present_imported_fleet)(fleet, call.client_version)


def _present_afresh(call: ProjectCall, fleet: Fleet) -> FleetReply:
    return present_fleet(_whole(Fleet.objects.all()).get(id=fleet.id), call.client_version)


def _present_offers(call: ProjectCall, admitted: AdmittedFleet, current: Fleet | None) -> FleetOffers:
    if admitted.kind != FleetKind.CLOUD:
        return {"offers": [], "total_offers": 0, "max_offer_price": None}
    market = load_market(call.project.id, now=timezone.now())
    near = load_cluster(current).place if current else None
    matches = market.search(Terms.of(admitted.spec).preview(near=near))
    return {
        "offers": [
            present_offer(match.offer, availability=match.availability, zones=match.zones)
            for match in islice(matches, DEFAULT_MAX_OFFERS)
        ],
        "total_offers": len(matches),
        "max_offer_price": matches.max_price,
        "no_offers_reason": None if matches else f"No offer fits: {matches.why_none}",
        "backend_problems": market.troubles,
    }


def _listed_addresses(spec: FleetSpec) -> set[str]:
    """What a stale plan could do harm by: it would remove hosts that its user never saw."""
    ssh = spec.configuration.ssh_config
    return {address_of(ssh, host) for host in ssh.hosts} if ssh else set()


def _whole(fleets: QuerySet[Fleet]) -> QuerySet[Fleet]:
    shown = Instance.objects.filter(is_shown=True).order_by("number")
    instances = shown.select_related("project").prefetch_related("claims")
    return fleets.select_related("project").prefetch_related(Prefetch("instances", instances))
