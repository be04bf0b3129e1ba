from collections.abc import Callable, Collection, Sequence

from django.utils import timezone

from backends.models import Account
from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.errors import AlreadyExists, Refused
from dstackd.core.models import Project, User
from dstackd.core.names import generate_name
from dstackd.core.nudges import Task
from dstackd.core.policies.rulings import under_policies
from dstackd.core.text import quoted
from fleets.decisions.terminations import Termination
from fleets.gateways.admission import admit_gateway
from fleets.gateways.machines import give_machine_back
from fleets.lookups import find_named
from fleets.models import Fleet, FleetKind
from fleets.models.gateways import Gateway
from fleets.specs.gateway import GatewayConfiguration, GatewaySpec

UPDATABLE_FIELDS = ("domain", "default")


def find_gateway(project: Project, name: str) -> Gateway:
    return find_named(project.gateways.existing(), project, [name])[0]


def why_not_updatable(gateway: Gateway, wanted: GatewayConfiguration) -> str | None:
    if gateway.is_deleting:
        return f"Gateway '{gateway}' is being deleted. Wait until it is gone, or use another name."
    changed = [field for field, value in wanted if value != getattr(gateway.configuration, field)]
    if fixed := [field for field in changed if field not in UPDATABLE_FIELDS]:
        return f"{quoted(fixed)} of gateway '{gateway}' cannot change. Delete it first, or use another name."
    return None


def plan_gateway(
    project: Project, spec: GatewaySpec, user: User, *, edited: Sequence[str] | None = None
) -> tuple[Account, GatewaySpec]:
    """What applying would store. It asks the policies and the provider: hold no transaction."""
    bare = GatewaySpec(configuration=spec.configuration)  # As they see it at apply, which has no path.
    with under_policies("gateway", bare, project, user, edited=edited) as ruled:
        account = admit_gateway(ruled.configuration, project)
    return account, spec.model_copy(update={"configuration": ruled.configuration})


def apply_gateway(
    project: Project,
    given: GatewayConfiguration,
    *,
    was_planned: Callable[[Gateway], bool] | None,
    actor: User,
    edited: Sequence[str] | None = None,
) -> Gateway:
    """Create it or, unless `was_planned` is None, update the one of that name."""
    account, spec = plan_gateway(project, GatewaySpec(configuration=given), actor, edited=edited)
    wanted = spec.configuration
    with atomic_changes(actor) as changes:
        lock_project(project)
        gateways = {gateway.name: gateway for gateway in project.gateways.existing().locked()}
        if (gateway := gateways.get(wanted.name or "")) is None:
            gateway = _create(changes, account, wanted, actor)
            has_default = any(other.is_default for other in gateways.values())
            is_default = not has_default if wanted.default is None else wanted.default
        elif was_planned is None:
            raise AlreadyExists(f"Gateway '{gateway}' exists already. Delete it first, or use another name.")
        elif not was_planned(gateway):
            raise Refused(f"Gateway '{gateway}' has changed since the plan was made. Apply it again.")
        else:
            _update(changes, gateway, wanted)
            is_default = gateway.is_default if wanted.default is None else wanted.default
        _keep_as_given(changes, gateway, given, edited)
        _set_default(changes, gateway, gateways.values(), is_default=is_default)
        return gateway


def set_default_gateway(project: Project, name: str, *, actor: User) -> None:
    with atomic_changes(actor) as changes:
        lock_project(project)
        gateways = list(project.gateways.existing().locked())
        if (gateway := find_gateway(project, name)).is_deleting:
            raise Refused(f"Gateway '{gateway}' is being deleted, so it cannot be the default.")
        _set_default(changes, gateway, gateways, is_default=True)


def set_domain(project: Project, name: str, domain: str | None, *, actor: User) -> Gateway:
    """Services keep the address that they have."""
    seen = find_gateway(project, name)
    wanted = seen.configuration.model_copy(update={"domain": domain, "default": None})
    return apply_gateway(
        project, wanted, was_planned=lambda gateway: gateway == seen, actor=actor, edited=["domain"]
    )


def delete_gateways(project: Project, names: Collection[str], *, actor: User) -> None:
    """All of them or none, at any stage, without waiting. Their services end with `gateway_error`."""
    now = timezone.now()
    with atomic_changes(actor) as changes:
        gateways = find_named(project.gateways.existing().locked(), project, names)
        for gateway in (gateway for gateway in gateways if not gateway.is_deleting):
            changes.update(gateway, is_deleting=True, is_default=False, status_message="", due_at=now)
            changes.record("Gateway marked for deletion", gateway)
            give_machine_back(changes, gateway, Termination.BY_USER, now=now)
            changes.nudge(Task.PROCESS_GATEWAY, gateway.id)
            for owner_id in gateway.sites.values_list("id", flat=True):
                changes.nudge(Task.PROCESS_RUN, owner_id)


def refuse_while_it_has_gateways(account: Account, kept_regions: Collection[str] | None, **_: object) -> None:
    """Before a backend loses regions or, with None, is deleted."""
    stranded = account.gateways.existing().exclude(region__in=[it.lower() for it in kept_regions or ()])
    if names := stranded.order_by("name").values_list("name", flat=True):
        where = "" if kept_regions is None else " in regions that it would lose"
        raise Refused(
            f"Backend '{account}' still has the gateways {quoted(names)}{where}. Delete them first."
        )


def refuse_while_project_has_gateways(project: Project, **_: object) -> None:
    if names := project.gateways.existing().order_by("name").values_list("name", flat=True):
        raise Refused(f"Project '{project}' still has the gateways {quoted(names)}. Delete them first.")


def _create(changes: Changes, account: Account, wanted: GatewayConfiguration, actor: User) -> Gateway:
    # Locked, so that the backend cannot be deleted or lose the region meanwhile.
    as_admitted = Account.objects.existing().filter(id=account.id, encrypted_config=account.encrypted_config)
    if not as_admitted.select_for_update(no_key=True).values_list("id"):
        raise Refused(f"Backend '{account}' has just changed. Apply the gateway again.")
    project = account.project
    name = wanted.name or generate_name(project.gateways.existing())
    # With its dot, the name is none that a user's fleet could have.
    spec: dict[str, object] = {"configuration": {"nodes": 1}, "profile": {}}
    fleet = Fleet(project=project, name=f"gateway.{name}", kind=FleetKind.GATEWAY, spec=spec)
    gateway = Gateway(
        project=project,
        account=account,
        user=actor,
        fleet=changes.create(fleet),
        name=name,
        spec=_stored(wanted, name),
        region=wanted.region.lower(),
        due_at=timezone.now(),
    )
    changes.record("Gateway created", changes.create(gateway))
    changes.nudge(Task.PROCESS_GATEWAY, gateway.id)
    return gateway


def _update(changes: Changes, gateway: Gateway, wanted: GatewayConfiguration) -> None:
    if why := why_not_updatable(gateway, wanted):
        raise Refused(why)
    if wanted.domain != gateway.configuration.domain:
        changes.record(f"Gateway's domain is now {wanted.domain or 'unset'}", gateway)
    changes.update(gateway, spec=_stored(wanted, gateway.name), former_address="")


def _keep_as_given(
    changes: Changes, gateway: Gateway, given: GatewayConfiguration, edited: Sequence[str] | None
) -> None:
    fields = _stored(given, gateway.name)
    if edited is not None and gateway.given_spec:
        fields = gateway.given_spec | {name: fields[name] for name in edited}
    if (given_spec := None if fields == gateway.spec else fields) != gateway.given_spec:
        changes.update(gateway, given_spec=given_spec)


def _stored(wanted: GatewayConfiguration, name: str) -> dict[str, object]:
    return wanted.model_dump(mode="json") | {"name": name, "default": None}  # That has a column.


def _set_default(
    changes: Changes, gateway: Gateway, others: Collection[Gateway], *, is_default: bool
) -> None:
    """The project's row must be locked, which keeps it to one."""
    for other in others:
        if is_default and other.is_default and other != gateway:
            changes.update(other, is_default=False)
            changes.record("Gateway is no longer the default", other)
    if is_default != gateway.is_default:
        changes.update(gateway, is_default=is_default)
        changes.record(f"Gateway is {'now' if is_default else 'no longer'} the default", gateway)
