from datetime import datetime
from typing import Annotated, Literal
from uuid import UUID

from django.db.models import Prefetch, QuerySet
from pydantic import ConfigDict
from typing_extensions import TypedDict

from backends.types import BackendType
from dstackd.core.api.routes import ADMINS, READERS, ProjectCall, Routes
from dstackd.core.api.wire import Body, ClientVersion, Json, Names, PlanAction
from dstackd.core.errors import NotFound
from dstackd.core.specs.schemas import holding
from dstackd.core.text import without_markup
from fleets.gateways import actions
from fleets.models import Instance
from fleets.models.gateways import Gateway
from fleets.specs.gateway import GatewayConfiguration, GatewaySpec
from fleets.statuses import GatewayStatus

routes = Routes()


class ListGatewaysBody(Body):
    include_imported: bool = False


class GetGatewayBody(Body):
    name: str


class GatewayPlanBody(Body):
    spec: GatewaySpec


class SeenGateway(Body):
    model_config = ConfigDict(extra="ignore")

    id: UUID
    configuration: GatewayConfiguration


class GatewayPlan(Body):
    spec: GatewaySpec
    current_resource: SeenGateway | None = None


class ApplyGatewayBody(Body):
    plan: GatewayPlan
    force: bool


class CreateGatewayBody(Body):
    configuration: GatewayConfiguration


class DeleteGatewaysBody(Body):
    names: Names


class SetDefaultBody(Body):
    name: str
    gateway_project: str | None = None


class SetDomainBody(Body):
    name: str
    wildcard_domain: str


class GatewayMachineReply(TypedDict):
    hostname: str | None
    replica_num: int
    backend: BackendType
    region: str
    created_at: datetime
    status: Annotated[str, holding(Literal["provisioning", "running", "terminating"])]
    status_message: str | None


class GatewayReply(TypedDict):
    id: UUID
    name: str
    project_name: str
    configuration: Annotated[Json, holding(GatewayConfiguration)]
    created_at: datetime
    status: Annotated[str, holding(GatewayStatus)]
    status_message: str | None
    hostname: str | None
    """Of its load balancer. Without one, the address is in `replicas`."""
    ip_address: str | None
    wildcard_domain: str | None
    default: bool
    replicas: list[GatewayMachineReply]


class GatewayPlanReply(TypedDict):
    project_name: str
    user: str
    spec: Annotated[Json, holding(GatewaySpec)]
    effective_spec: Annotated[Json, holding(GatewaySpec)]
    current_resource: GatewayReply | None
    action: PlanAction


@routes.project("gateways/list", READERS)
def list_gateways(call: ProjectCall, body: ListGatewaysBody) -> list[GatewayReply]:
    """List the gateways."""
    return [_present(gateway, call.client_version) for gateway in _whole(call).order_by("created_at")]


@routes.project("gateways/get", READERS)
def get_gateway(call: ProjectCall, body: GetGatewayBody) -> GatewayReply:
    """Get a gateway, with its `configuration` as it was before the policies."""
    gateway = actions.find_gateway(call.project, body.name)
    reply = _present_afresh(call, gateway)
    if gateway.given_spec:  # An older client compares it with its file, and deletes a gateway that differs.
        reply["configuration"] = gateway.given_spec | {"default": reply["default"]}
    return reply


@routes.project("gateways/get_plan", ADMINS)
def plan_gateway(call: ProjectCall, body: GatewayPlanBody) -> GatewayPlanReply:
    """Show what applying a spec would do. Changes nothing."""
    _, effective = actions.plan_gateway(call.project, body.spec, call.user)
    wanted = effective.configuration
    current = _whole(call).filter(name=wanted.name or "").first()
    is_update = current is not None and actions.why_not_updatable(current, wanted) is None
    return {
        "project_name": call.project.name,
        "user": call.user.name,
        "spec": body.spec.model_dump(mode="json"),
        "effective_spec": effective.model_dump(mode="json"),
        "current_resource": _present(current, call.client_version) if current else None,
        "action": "update" if is_update else "create",
    }


@routes.project("gateways/apply", ADMINS)
def apply_gateway(call: ProjectCall, body: ApplyGatewayBody) -> GatewayReply:
    """Create a gateway. To update one, send the plan's `current_resource`, or `force`."""
    seen = body.plan.current_resource

    def was_planned(gateway: Gateway) -> bool:
        if body.force or seen is None:
            return body.force
        return (seen.id, seen.configuration.domain) == (gateway.id, gateway.configuration.domain)

    wanted = _as_meant(body.plan.spec.configuration, call.client_version)
    gateway = actions.apply_gateway(call.project, wanted, was_planned=was_planned, actor=call.user)
    return _present_afresh(call, gateway)


@routes.project("gateways/create", ADMINS)
def create_gateway(call: ProjectCall, body: CreateGatewayBody) -> GatewayReply:
    """Create a gateway, as older clients do. `gateways/apply` does that too."""
    wanted = _as_meant(body.configuration, call.client_version)
    return _present_afresh(
        call, actions.apply_gateway(call.project, wanted, was_planned=None, actor=call.user)
    )


@routes.project("gateways/delete", ADMINS)
def delete_gateways(call: ProjectCall, body: DeleteGatewaysBody) -> None:
    """Delete gateways."""
    actions.delete_gateways(call.project, body.names, actor=call.user)


@routes.project("gateways/set_default", ADMINS)
def set_default_gateway(call: ProjectCall, body: SetDefaultBody) -> None:
    """Choose the gateway of services that name none."""
    if body.gateway_project not in (None, call.project.name):
        raise NotFound(
            f"Gateway '{body.gateway_project}/{body.name}' is not one of project '{call.project}'."
        )
    actions.set_default_gateway(call.project, body.name, actor=call.user)


@routes.project("gateways/set_wildcard_domain", ADMINS)
def set_domain(call: ProjectCall, body: SetDomainBody) -> GatewayReply:
    """Change the domain under which a gateway publishes services."""
    gateway = actions.set_domain(call.project, body.name, body.wildcard_domain or None, actor=call.user)
    return _present_afresh(call, gateway)


def _as_meant(wanted: GatewayConfiguration, version: ClientVersion) -> GatewayConfiguration:
    """Older clients send `default: false` for a file that does not say."""
    is_unsaid = version is not None and version < (0, 21, 1) and not wanted.default
    return wanted.model_copy(update={"default": None}) if is_unsaid else wanted


def _whole(call: ProjectCall) -> QuerySet[Gateway]:
    machines = Prefetch("fleet__instances", Instance.objects.existing().order_by("created_at"))
    return call.project.gateways.existing().select_related("fleet").prefetch_related(machines)


def _present_afresh(call: ProjectCall, gateway: Gateway) -> GatewayReply:
    for whole in _whole(call).filter(id=gateway.id):
        return _present(whole, call.client_version)
    raise NotFound(f"Gateway '{gateway}' has just been deleted.")


def _present(gateway: Gateway, version: ClientVersion) -> GatewayReply:
    message = f"Being deleted. {gateway.status_message}" if gateway.is_deleting else gateway.status_message
    # A failed one's last machine would hide its status in the client's table.
    instances = [] if gateway.status == GatewayStatus.FAILED else list(gateway.fleet.instances.all())[-1:]
    is_old = version is not None and version < (0, 20, 25)
    return {
        "id": gateway.id,
        "name": gateway.name,
        "project_name": gateway.project.name,
        "configuration": gateway.spec | {"default": gateway.is_default},
        "created_at": gateway.created_at,
        "status": gateway.status,
        "status_message": without_markup(message).strip() or None,
        "hostname": (gateway.address or None) if gateway.is_balanced or is_old else None,
        "ip_address": "".join(instance.hostname for instance in instances) if is_old else None,
        "wildcard_domain": gateway.configuration.domain,
        "default": gateway.is_default,
        "replicas": [_present_machine(gateway, instance) for instance in instances],
    }


def _present_machine(gateway: Gateway, instance: Instance) -> GatewayMachineReply:
    status = "running" if instance.id == gateway.serving_id else "provisioning"
    return {
        "hostname": instance.hostname or None,
        "replica_num": 0,
        "backend": gateway.configuration.backend,
        "region": gateway.region,
        "created_at": instance.created_at,
        "status": "terminating" if instance.termination_reason else status,
        "status_message": without_markup(instance.status_message) or None,
    }
