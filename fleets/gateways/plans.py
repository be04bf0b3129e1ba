"""What a gateway is to serve, from the database alone."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db import transaction
from django.db.models import F, Q

from dstackd.core.encryption import decrypt
from dstackd.core.models import GlobalRole, Member, ProjectRole, Token
from fleets.gateways.keeper import protocol
from fleets.gateways.keeper.credentials import HINT_LENGTH
from fleets.models import Allocation
from fleets.models.gateways import Gateway, Site, Upstream


@dataclass(frozen=True)
class Intent:
    plan: protocol.Plan
    sites: Sequence[Site]
    upstreams: Sequence[Upstream]


def load_intent(gateway: Gateway) -> Intent:
    """The generation is taken before the rows are read, so a higher one has read them later."""
    own = Gateway.objects.filter(id=gateway.id)
    with transaction.atomic():
        own.update(generation=F("generation") + 1)
        generation = own.values_list("generation", flat=True).get()
    sites = list(gateway.sites.order_by("created_at"))
    upstreams = list(gateway.upstreams.filter(has_left=False).select_related("allocation").order_by("pk"))
    replicas: defaultdict[UUID, list[protocol.Replica]] = defaultdict(list)
    for upstream in upstreams:
        if upstream.is_wanted and upstream.hops and (port := host_port(upstream.allocation)):
            key = decrypt(upstream.encrypted_key)
            replicas[upstream.owner_id].append(
                {"id": upstream.pk.hex, "hops": upstream.hops, "port": port, "key": key}
            )
    uses_acme = gateway.configuration.certificate is not None and not gateway.is_balanced
    admitted = _admitted_tokens(gateway.project_id)
    plan: protocol.Plan = {
        "generation": generation,
        "project": gateway.project.name,
        "acme": {"directory": settings.ACME_DIRECTORY, "email": settings.ACME_EMAIL} if uses_acme else None,
        "is_balanced": gateway.is_balanced,
        "wake_seconds": settings.WAKE_TIME_LIMIT.total_seconds(),
        "token_digests": sorted(admitted),
        "token_expiries": {digest: at.timestamp() for digest, at in admitted.items() if at},
        "token_hints": sorted(it[:HINT_LENGTH] for it in Token.objects.values_list("digest", flat=True)),
        "sites": [_as_planned(site, replicas[site.id]) for site in sites],
    }
    return Intent(plan, sites, upstreams)


def host_port(allocation: Allocation) -> int | None:
    """Where the host's `localhost` has it."""
    return allocation.port if allocation.is_on_host_network else allocation.ports.get(str(allocation.port))


def _admitted_tokens(project_id: UUID) -> dict[str, datetime | None]:
    """When each expires, by its digest."""
    members = Member.objects.filter(project_id=project_id).exclude(role=ProjectRole.VIEWER).values("user_id")
    tokens = Token.objects.working().filter(Q(user__in=members) | Q(user__global_role=GlobalRole.ADMIN))
    return dict(tokens.order_by("digest").values_list("digest", "expires_at"))


def _as_planned(site: Site, replicas: list[protocol.Replica]) -> protocol.Site:
    model: protocol.Model | None = None
    if site.model is not None:
        created = int(site.created_at.timestamp())
        model = {"name": site.model["name"], "prefix": site.model["prefix"], "created": created}
    return {
        "id": site.id.hex,
        "name": site.name,
        "domain": site.domain,
        "https": site.https,
        "auth": site.auth,
        "limits": [_as_limit(limit) for limit in site.rate_limits],
        "model": model,
        "replicas": replicas,
        "can_wake": site.can_wake,
        "why_unready": site.why_unready,
    }


def _as_limit(wire: dict[str, Any]) -> protocol.Limit:
    header = wire["key"].get("header")
    return {"prefix": wire["prefix"], "header": header, "rps": wire["rps"], "burst": wire["burst"]}
