"""What applying a configuration would do, for each kind, and how to do just that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from django.utils import timezone

from dstackd.console.admin.offer_tables import offer_sections
from dstackd.console.admin.pasting import logins_in
from dstackd.core.admin.sections import Section, Table
from dstackd.core.models import Project, Subject, User
from dstackd.core.text import quoted
from fleets import actions as fleet_actions
from fleets.admission import AdmittedFleet
from fleets.cloud.clusters import load_cluster
from fleets.cloud.market import load_market
from fleets.decisions.requisitions import Terms
from fleets.gateways import actions as gateway_actions
from fleets.models import Fleet, FleetKind
from fleets.specs.fleet import FleetConfiguration, FleetSpec
from fleets.specs.gateway import GatewayConfiguration, GatewaySpec
from fleets.specs.profile import Profile
from fleets.specs.volume import VolumeConfiguration
from fleets.ssh.keys import is_same_key
from fleets.volumes.actions import create_volume, plan_volume
from runs.actions import apply_run
from runs.decisions.updates import frozen_changes
from runs.planning import PlanOffers, plan_run
from runs.specs.base import BaseRunConfiguration
from runs.specs.files import AnyConfiguration
from runs.specs.run import RunConfiguration, RunSpec

Fields = dict[str, Any]

_AS_THE_CLIENT = Profile.model_construct(name="default")  # What it sends if there is no `profiles.yml`.


@dataclass(frozen=True)
class Plan:
    kind: str
    name: str | None
    wanted: Fields  # The spec that would be stored.
    apply: Callable[[], Subject]
    current: Subject | None = None  # What it would update.
    stored: Fields | None = None  # The spec of that.
    addresses: Sequence[str] = ()  # Of its SSH hosts, which can leave while its spec stays.
    remark: str = ""
    obstacle: str | None = None  # Why it cannot be applied.
    sections: Sequence[Section] = ()


def make_plan(project: Project, configuration: AnyConfiguration, user: User) -> Plan:
    if isinstance(configuration, BaseRunConfiguration):
        return _plan_run(project, configuration, user)
    if isinstance(configuration, FleetConfiguration):
        return _plan_fleet(project, configuration, user)
    if isinstance(configuration, GatewayConfiguration):
        return _plan_gateway(project, configuration, user)
    return _plan_volume(project, configuration, user)


def _plan_run(project: Project, configuration: RunConfiguration, user: User) -> Plan:
    spec = RunSpec(run_name=configuration.name, configuration=configuration, profile=_AS_THE_CLIENT)
    if (active := project.runs.unfinished().filter(name=configuration.name or "").first()) is not None:
        # The YAML says nothing of these, so an update leaves them as the client sent them.
        kept = ("profile", "ssh_key_pub", "configuration_path")
        spec = spec.model_copy(update={name: getattr(active.run_spec, name) for name in kept})
    plan = plan_run(project, spec, user)
    current = plan.current if plan.current and plan.current.finished_at is None else None
    frozen = frozen_changes(current.run_spec, plan.effective_spec) if current else []
    sections: list[Section] = []
    for part in plan.parts:
        title = "Offers" if len(plan.parts) == 1 else f"Offers for group {part.job_specs[0].replica_group}"
        sections += offer_sections(title, part.offers, part.why_no_offers, part.backend_problems)
    return Plan(
        "run",
        plan.effective_spec.run_name,
        plan.effective_spec.model_dump(mode="json"),
        lambda: apply_run(project, spec, was_planned=_is(current), actor=user),
        current,
        current.spec if current else None,
        remark="It replaces the finished run of that name." if plan.current and not current else "",
        obstacle=f"It is active, so {quoted(frozen)} cannot change. Stop it first, or use another name."
        if frozen
        else None,
        sections=sections,
    )


def _plan_fleet(project: Project, configuration: FleetConfiguration, user: User) -> Plan:
    current = project.fleets.listed().existing().filter(name=configuration.name or "").first()
    spec = FleetSpec(configuration=configuration, profile=_AS_THE_CLIENT)
    if current is not None and current.kind != FleetKind.LOCAL:
        spec = _as_an_update(current, configuration)
    admitted = fleet_actions.plan_fleet(project, spec, user)
    serving = (
        project.instances.in_service().filter(fleet=current, requisition__isnull=True).order_by("number")
    )
    addresses = list(serving.values_list("address", flat=True))
    is_cloud = admitted.kind == FleetKind.CLOUD
    return Plan(
        "fleet",
        admitted.spec.configuration.name,
        admitted.spec.model_dump(mode="json"),
        lambda: fleet_actions.apply_fleet(project, spec, was_planned=_is(current), actor=user),
        current,
        current.spec if current else None,
        addresses,
        obstacle=fleet_actions.why_not_updatable(current, admitted) if current else None,
        sections=_cloud_offers(project, admitted, current)
        if is_cloud
        else _host_changes(addresses, admitted),
    )


def _as_an_update(fleet: Fleet, configuration: FleetConfiguration) -> FleetSpec:
    """A key that the fleet has already keeps the comment of its `.pub` file, and so shows as no change."""
    fields = configuration.model_dump(mode="json")
    known = [it["ssh_key"]["public"] for it in logins_in(fleet.spec["configuration"]) if it.get("ssh_key")]
    for key in (login["ssh_key"] for login in logins_in(fields) if login.get("ssh_key")):
        key["public"] = next((text for text in known if is_same_key(text, key["public"])), key["public"])
    return FleetSpec.model_validate(fleet.spec | {"configuration": fields})


def _cloud_offers(project: Project, admitted: AdmittedFleet, current: Fleet | None) -> list[Section]:
    market = load_market(project.id, now=timezone.now())
    near = load_cluster(current).place if current and current.kind == FleetKind.CLOUD else None
    matches = market.search(Terms.of(admitted.spec).preview(near=near))
    why_none = "" if matches else f"No offer fits: {matches.why_none}"
    return offer_sections("Offers", PlanOffers((), matches), why_none, market.troubles)


def _host_changes(had: Sequence[str], admitted: AdmittedFleet) -> list[Section]:
    listed = [host.address for host in admitted.hosts]
    rows = [(address, "is removed") for address in had if address not in listed]
    rows += [(address, "stays" if address in had else "is added") for address in listed]
    return [Table("Hosts", ("host", "change"), rows)]


def _plan_gateway(project: Project, configuration: GatewayConfiguration, user: User) -> Plan:
    wanted = gateway_actions.plan_gateway(project, GatewaySpec(configuration=configuration), user)[1]
    current = project.gateways.existing().filter(name=wanted.configuration.name or "").first()
    return Plan(
        "gateway",
        wanted.configuration.name,
        wanted.configuration.model_dump(mode="json"),
        lambda: gateway_actions.apply_gateway(project, configuration, was_planned=_is(current), actor=user),
        current,
        current.spec if current else None,
        obstacle=gateway_actions.why_not_updatable(current, wanted.configuration) if current else None,
    )


def _plan_volume(project: Project, configuration: VolumeConfiguration, user: User) -> Plan:
    wanted = plan_volume(project, configuration, user)
    current = project.volumes.existing().filter(name=wanted.name or "").first()
    return Plan(
        "volume",
        wanted.name,
        wanted.model_dump(mode="json"),
        lambda: create_volume(project, configuration, actor=user),
        current,
        current.spec if current else None,
        obstacle="A volume cannot change. Delete it first, or use another name." if current else None,
    )


def _is(seen: Any) -> Callable[[Any], bool]:
    return lambda row: seen is not None and (row.id, row.spec) == (seen.id, seen.spec)
