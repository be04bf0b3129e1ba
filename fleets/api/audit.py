from datetime import datetime
from typing import Annotated
from uuid import UUID

from django.utils import timezone
from pydantic import Field
from typing_extensions import TypedDict

from backends.models import Account
from backends.protocol import ResourceKind
from dstackd.core.api.paging import PageByCreation
from dstackd.core.api.routes import ADMINS, ProjectCall, Routes
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body, Json
from dstackd.core.errors import NotFound
from dstackd.core.specs.schemas import holding
from fleets.audit import actions
from fleets.decisions.audit import OrphanStatus, Outcome
from fleets.models.audit import Audit, Orphan

routes = Routes()


class ListOrphansBody(PageByCreation):
    include_closed: bool = False
    limit: Annotated[int, Field(ge=0, le=1000)] = 1000


class OrphansBody(Body):
    ids: Annotated[list[UUID], Field(max_length=MAX_LIST_ITEMS)]


class BackendAuditReply(TypedDict):
    name: str
    tried_at: datetime | None
    whole_at: datetime | None
    """When every region last answered."""
    error: str | None
    missing_volume_ids: list[str]


class OrphanTotalsReply(TypedDict):
    total_count: int
    unpriced_count: int
    price: float
    cost: float


class AuditReply(TypedDict):
    backends: list[BackendAuditReply]
    orphans: Annotated[Json, holding(OrphanTotalsReply)]


class OrphanReply(TypedDict):
    """Something in a provider's account that carries this server's id, and that the server does not own."""

    id: UUID
    backend: str
    kind: Annotated[str, holding(ResourceKind)]
    resource_id: str
    region: str
    availability_zone: str | None
    instance_type: str | None
    is_stopped: bool
    is_origin_known: bool
    status: Annotated[str, holding(OrphanStatus | Outcome)]
    error: str | None
    price: float | None
    """In dollars an hour."""
    cost: float
    created_at: datetime
    seen_at: datetime
    remove_at: datetime | None
    closed_at: datetime | None


@routes.project("audit/get", ADMINS)
def get_audit(call: ProjectCall) -> AuditReply:
    """Get each backend's latest audit, and the totals of the open orphans."""
    accounts = call.project.accounts.existing().select_related("audit").order_by("name")
    totals = Orphan.objects.shown_to(call.project.id).totals(timezone.now())
    return {"backends": [_present_audit(account) for account in accounts], "orphans": totals._asdict()}


@routes.project("audit/start", ADMINS)
def start_audit(call: ProjectCall) -> None:
    """Audit the project's backends now."""
    actions.start_audits(call.project.accounts.existing())


@routes.project("orphans/list", ADMINS)
def list_orphans(call: ProjectCall, body: ListOrphansBody) -> list[OrphanReply]:
    """List a page of the resources that audits have found without an owner."""
    orphans, now = Orphan.objects.shown_to(call.project.id), timezone.now()
    page = body.of(orphans if body.include_closed else orphans.open(), body.limit)
    return [_present_orphan(orphan, now) for orphan in page]


@routes.project("orphans/keep", ADMINS)
def keep_orphans(call: ProjectCall, body: OrphansBody) -> None:
    """Keep orphans from being removed."""
    actions.keep_orphans(_shown(call, body.ids), actor=call.user)


@routes.project("orphans/remove", ADMINS)
def remove_orphans(call: ProjectCall, body: OrphansBody) -> None:
    """Have orphans removed now."""
    actions.remove_orphans(_shown(call, body.ids), actor=call.user)


def _shown(call: ProjectCall, ids: list[UUID]) -> set[UUID]:
    shown = set(Orphan.objects.shown_to(call.project.id).filter(id__in=ids).values_list("id", flat=True))
    if unknown := [wanted for wanted in ids if wanted not in shown]:
        raise NotFound(f"Orphan '{unknown[0]}' does not exist in project '{call.project}'.")
    return shown


def _present_audit(account: Account) -> BackendAuditReply:
    audit = Audit.of(account)
    return {
        "name": account.name,
        "tried_at": audit.tried_at,
        "whole_at": audit.whole_at,
        "error": audit.error or None,
        "missing_volume_ids": audit.missing_volume_ids,
    }


def _present_orphan(orphan: Orphan, now: datetime) -> OrphanReply:
    return {
        "id": orphan.id,
        "backend": orphan.backend,
        "kind": orphan.kind,
        "resource_id": orphan.resource_id,
        "region": orphan.region,
        "availability_zone": orphan.zone or None,
        "instance_type": orphan.instance_type or None,
        "is_stopped": orphan.is_stopped,
        "is_origin_known": orphan.is_traced,
        "status": orphan.state,
        "error": orphan.error or None,
        "price": orphan.price,
        "cost": round(orphan.cost_at(now), 4),
        "created_at": orphan.created_at,
        "seen_at": orphan.seen_at,
        "remove_at": orphan.remove_at,
        "closed_at": orphan.closed_at,
    }
