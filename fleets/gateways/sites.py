"""How a service gets onto a gateway. This is all of gateways that the runs use."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum, auto
from typing import Any
from uuid import UUID

from django.utils import timezone

from dstackd.core.changes import Changes
from dstackd.core.errors import NotFound, Refused
from dstackd.core.models import Project
from dstackd.core.nudges import Task
from dstackd.core.specs.references import EntityReference
from dstackd.core.text import storable
from fleets.gateways.domains import read_domain
from fleets.gateways.keeper.protocol import COUNTED_SECONDS, MODEL_HOST
from fleets.models.gateways import REPLICA_IS_GONE, Gateway, Site, Upstream
from fleets.statuses import GatewayStatus

MAX_PREFIX_BYTES = 1000  # Escaped, it must fit the 4096 bytes that nginx reads at once.
MAX_RATE_LIMITS = 32  # Each takes 2 MB of the gateway's memory.


@dataclass(frozen=True)
class SiteOrder:
    """None of it changes while the service lives. The mappings are in the configuration's wire form."""

    name: str | None  # None only in a plan.
    gateway: bool | EntityReference | None
    https: bool | None  # None: if the gateway has a certificate.
    auth: bool
    rate_limits: Sequence[dict[str, Any]]
    model: dict[str, Any] | None


class ReplicaState(Enum):
    JOINING = auto()
    SERVING = auto()
    LEAVING = auto()  # It may still have requests.
    FAILED = auto()


@dataclass(frozen=True)
class Registration:
    state: ReplicaState
    message: str = ""


@dataclass(frozen=True)
class SiteState:
    failure: str | None  # Why the service cannot go on.
    is_counted: bool  # Its requests have been counted lately, so that a low count means few requests.


def check_site(project: Project, order: SiteOrder) -> bool:
    """Say whether a gateway would serve it. Raises `Refused`."""
    return _draft(project, order) is not None


def publish_site(changes: Changes, project: Project, owner_id: UUID, order: SiteOrder) -> str | None:
    """Return its address, without a final slash, or None if no gateway is to serve it. Raises `Refused`."""
    if (site := _draft(project, order)) is None:
        return None
    site.id = owner_id
    changes.record(f"Gateway serves {site.url}", site.gateway)
    changes.nudge(Task.PROCESS_GATEWAY, site.gateway_id)
    return changes.create(site).url


def load_site(owner_id: UUID, *, now: datetime | None = None) -> SiteState:
    """Nothing is amiss with a service that is on no gateway."""
    if (gateway := Gateway.objects.filter(sites=owner_id).first()) is None:
        return SiteState(failure=None, is_counted=True)
    lately = (now or timezone.now()) - timedelta(seconds=COUNTED_SECONDS)
    return SiteState(
        failure=_deleted(gateway) if gateway.is_deleting else None,
        is_counted=gateway.reported_at is not None and gateway.reported_at > lately,
    )


def explain_site(changes: Changes, owner_id: UUID, *, can_wake: bool, why: str) -> None:
    """Say whether a request that finds no replica is to wait, and what it is told. Called at every pass."""
    own, told = Site.objects.filter(id=owner_id), {"can_wake": can_wake, "why_unready": storable(why)}
    for gateway_id in own.exclude(**told).values_list("gateway_id", flat=True):
        own.update(**told)
        changes.nudge(Task.PROCESS_GATEWAY, gateway_id)


def set_replicas(changes: Changes, owner_id: UUID, allocation_ids: Collection[UUID]) -> None:
    """Have exactly these get its requests, each at its `port`. Called at every pass of the owner."""
    rows = Upstream.objects.filter(owner_id=owner_id)
    known = list(rows.values_list("pk", "is_wanted", "gateway_id"))
    for allocation_id, is_wanted, gateway_id in known:
        if is_wanted and allocation_id not in allocation_ids:
            rows.filter(pk=allocation_id).update(is_wanted=False)
            changes.nudge(Task.PROCESS_GATEWAY, gateway_id)
    if any(allocation_id not in allocation_ids for allocation_id, *_ in known):
        for allocation_id in rows.filter(REPLICA_IS_GONE, retry_at=None).values_list("pk", flat=True):
            changes.nudge(Task.PROCESS_GATEWAY, allocation_id)
    if new := set(allocation_ids) - {allocation_id for allocation_id, *_ in known}:
        gateway_id = Site.objects.values_list("gateway_id", flat=True).get(id=owner_id)
        for allocation_id in new:
            changes.create(Upstream(allocation_id=allocation_id, gateway_id=gateway_id, owner_id=owner_id))
            changes.nudge(Task.PROCESS_GATEWAY, allocation_id)


def load_registrations(owner_id: UUID) -> dict[UUID, Registration]:
    """By allocation. One that has left is absent. Each change nudges `Task.PROCESS_RUN` with the owner."""
    upstreams = Upstream.objects.filter(owner_id=owner_id, has_left=False).select_related("gateway")
    return {upstream.pk: _registration(upstream) for upstream in upstreams}


def withdraw_site(changes: Changes, owner_id: UUID) -> None:
    """Its name is free for another as soon as this commits."""
    set_replicas(changes, owner_id, ())
    for site in Site.objects.filter(id=owner_id).select_related("gateway"):
        changes.record(f"Gateway no longer serves {site.url}", site.gateway)
        changes.nudge(Task.PROCESS_GATEWAY, site.gateway_id)
        site.delete()


def _registration(upstream: Upstream) -> Registration:
    if upstream.gateway.is_deleting:
        return Registration(ReplicaState.FAILED, _deleted(upstream.gateway))
    if upstream.has_failed:
        return Registration(ReplicaState.FAILED, upstream.problem)
    if not upstream.is_wanted:
        return Registration(ReplicaState.LEAVING)
    return Registration(
        ReplicaState.SERVING if upstream.is_serving else ReplicaState.JOINING, upstream.problem
    )


def _deleted(gateway: Gateway) -> str:
    return f"Gateway '{gateway}' was deleted."


def _draft(project: Project, order: SiteOrder) -> Site | None:
    if (gateway := _choose_gateway(project, order.gateway)) is None:
        return None
    _check_order(order)
    configuration = gateway.configuration
    if gateway.status != GatewayStatus.RUNNING:
        raise Refused(
            f"Gateway '{gateway}' is {gateway.status}, not running. "
            "See `dstack gateway list -v`, or set `gateway: false`."
        )
    if configuration.domain is None:
        raise Refused(f"Gateway '{gateway}' has no `domain`. Give it one, or set `gateway: false`.")
    if order.https and configuration.certificate is None:
        raise Refused(f"Gateway '{gateway}' has no `certificate`. Remove `https`, or set it to false.")
    if order.https is False and gateway.is_balanced:
        raise Refused(f"The load balancer of gateway '{gateway}' serves only HTTPS. Remove `https: false`.")
    return Site(
        gateway=gateway,
        name=order.name or "",
        domain=read_domain(configuration.domain, project.name),
        https=order.https is not False and configuration.certificate is not None,
        auth=order.auth,
        rate_limits=order.rate_limits,
        model=order.model,
    )


def _choose_gateway(project: Project, wish: bool | EntityReference | None) -> Gateway | None:
    gateways = project.gateways.filter(is_deleting=False)
    if isinstance(wish, EntityReference):
        if wish.project not in (None, project.name) or not (named := gateways.filter(name=wish.name).first()):
            raise NotFound(f"Gateway '{wish}' does not exist in project '{project}'.")
        return named
    default = None if wish is False else gateways.filter(is_default=True).first()
    if wish and default is None:
        raise NotFound(f"Project '{project}' has no default gateway. Create one, or remove `gateway: true`.")
    return default


def _check_order(order: SiteOrder) -> None:
    if order.name == MODEL_HOST:
        raise Refused(f"On a gateway, the name '{MODEL_HOST}' is the model endpoint's. Use another.")
    if order.name and order.name.endswith("-"):
        raise Refused(f"On a gateway, '{order.name}' is part of a host's name, and so cannot end in '-'.")
    if order.model and order.model["format"] != "openai":
        raise Refused(
            f"A gateway serves no `model` of the format `{order.model['format']}`. "
            "Use `openai`, or set `gateway: false`."
        )
    if len(order.rate_limits) > MAX_RATE_LIMITS:
        raise Refused(f"On a gateway, a service has at most {MAX_RATE_LIMITS} `rate_limits`.")
    if any(len(limit["prefix"].encode(errors="replace")) > MAX_PREFIX_BYTES for limit in order.rate_limits):
        raise Refused(f"On a gateway, a `prefix` of `rate_limits` has at most {MAX_PREFIX_BYTES} bytes.")
