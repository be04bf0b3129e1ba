"""Each route is there twice: under a project for its webhooks, and under `/api/` for the whole server's."""

from collections.abc import Callable
from datetime import datetime
from typing import Annotated
from uuid import UUID

from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.api.paging import PageByCreation
from dstackd.core.api.routes import ADMINS, Call, Handler, ProjectCall, Routes
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body, Names
from dstackd.core.models import Project
from dstackd.webhooks import actions
from dstackd.webhooks.models import Delivery, DeliveryStatus, Format, Webhook
from dstackd.webhooks.payloads import WebhookPayload

routes = Routes()


class WebhookBody(Body):
    name: str


class CreateWebhookBody(WebhookBody):
    url: str = Field(repr=False)
    format: Format = Format.JSON
    kinds: Names = []
    statuses: Names = []


class UpdateWebhookBody(WebhookBody):
    url: str | None = Field(default=None, repr=False)
    format: Format | None = None
    kinds: Names | None = None
    statuses: Names | None = None
    is_active: bool | None = None


class DeleteWebhooksBody(Body):
    names: Names


class ListDeliveriesBody(WebhookBody, PageByCreation):
    status: DeliveryStatus | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 100


class SendAgainBody(WebhookBody):
    delivery_ids: Annotated[list[UUID], Field(max_length=MAX_LIST_ITEMS)]


class WebhookReply(TypedDict):
    id: UUID
    name: str
    project_name: str | None
    origin: str
    format: Format
    kinds: list[str]
    statuses: list[str]
    is_active: bool
    error: str | None
    dropped: int
    created_at: datetime


class WebhookWithSecret(WebhookReply):
    secret: str


class DeliveryReply(TypedDict):
    id: UUID
    status: DeliveryStatus
    attempts: int
    response_status: int | None
    error: str | None
    created_at: datetime
    attempted_at: datetime | None
    due_at: datetime | None
    payload: WebhookPayload


def _route(action: str) -> Callable[[Handler], Handler]:
    in_project = routes.project(f"webhooks/{action}", ADMINS)
    on_server = routes.server(f"webhooks/{action}", admins_only=True)
    return lambda handler: on_server(in_project(handler))


@_route("list")
def list_webhooks(call: Call) -> list[WebhookReply]:
    """List the webhooks, without their URLs' paths and their secrets."""
    webhooks = actions.webhooks_of(_project(call), call.user).select_related("project")
    return [_present(webhook) for webhook in webhooks.order_by("name")]


@_route("create")
def create_webhook(call: Call, body: CreateWebhookBody) -> WebhookWithSecret:
    """Create a webhook, and show its secret this once."""
    webhook, secret = actions.create_webhook(_project(call), **dict(body), actor=call.user)
    return {**_present(webhook), "secret": secret}


@_route("update")
def update_webhook(call: Call, body: UpdateWebhookBody) -> WebhookReply:
    """Change the given fields of a webhook."""
    return _present(actions.update_webhook(_project(call), **dict(body), actor=call.user))


@_route("rotate_secret")
def rotate_secret(call: Call, body: WebhookBody) -> WebhookWithSecret:
    """Give a webhook a new secret. The former one signs too for 24 hours."""
    webhook, secret = actions.rotate_secret(_project(call), body.name, actor=call.user)
    return {**_present(webhook), "secret": secret}


@_route("delete")
def delete_webhooks(call: Call, body: DeleteWebhooksBody) -> None:
    """Delete webhooks with their deliveries: all of them or none."""
    actions.delete_webhooks(_project(call), body.names, actor=call.user)


@_route("list_deliveries")
def list_deliveries(call: Call, body: ListDeliveriesBody) -> list[DeliveryReply]:
    """List a page of a webhook's deliveries."""
    deliveries = actions.get_webhook(_project(call), body.name, call.user).deliveries.all()
    if body.status is not None:
        deliveries = deliveries.filter(status=body.status)
    return [_present_delivery(delivery) for delivery in body.of(deliveries, body.limit)]


@_route("send_test")
def send_test(call: Call, body: WebhookBody) -> DeliveryReply:
    """Queue a test message for a webhook, ahead of its backlog."""
    return _present_delivery(actions.send_test(_project(call), body.name, actor=call.user))


@_route("send_again")
def send_again(call: Call, body: SendAgainBody) -> None:
    """Queue deliveries of a webhook again, ahead of its backlog."""
    actions.send_again(_project(call), body.name, body.delivery_ids, actor=call.user)


def _project(call: Call) -> Project | None:
    return call.project if isinstance(call, ProjectCall) else None


def _present(webhook: Webhook) -> WebhookReply:
    return {
        "id": webhook.id,
        "name": webhook.name,
        "project_name": webhook.project.name if webhook.project else None,
        "origin": webhook.origin,
        "format": Format(webhook.format),
        "kinds": webhook.kinds,
        "statuses": webhook.statuses,
        "is_active": webhook.is_active,
        "error": webhook.error or None,
        "dropped": webhook.dropped,
        "created_at": webhook.created_at,
    }


def _present_delivery(delivery: Delivery) -> DeliveryReply:
    return {
        "id": delivery.id,
        "status": DeliveryStatus(delivery.status),
        "attempts": delivery.attempts,
        "response_status": delivery.response_status,
        "error": delivery.error or None,
        "created_at": delivery.created_at,
        "attempted_at": delivery.attempted_at,
        "due_at": delivery.due_at,
        "payload": delivery.payload,
    }
