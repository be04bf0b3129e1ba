from collections.abc import Iterator
from datetime import datetime
from typing import Annotated
from uuid import UUID

from django.db.models import Prefetch, Q
from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.access import visible_targets
from dstackd.core.api.paging import Moment, page_of
from dstackd.core.api.routes import Call, Routes
from dstackd.core.api.wire import Body
from dstackd.core.models import Event, EventTarget, TargetKind
from dstackd.core.specs.schemas import holding

MAX_FILTER_ITEMS = 16

Ids = Annotated[list[UUID], Field(min_length=1, max_length=MAX_FILTER_ITEMS)] | None

routes = Routes()


class ListEventsBody(Body):
    target_projects: Ids = None
    target_users: Ids = None
    target_fleets: Ids = None
    target_instances: Ids = None
    target_runs: Ids = None
    target_jobs: Ids = None
    target_volumes: Ids = None
    target_gateways: Ids = None
    target_gateway_replicas: Ids = None
    target_secrets: Ids = None
    target_presets: Ids = None
    within_projects: Ids = None
    within_fleets: Ids = None
    within_runs: Ids = None
    within_gateways: Ids = None
    include_target_types: Annotated[list[str], Field(min_length=1, max_length=MAX_FILTER_ITEMS)] | None = None
    actors: Annotated[list[UUID | None], Field(min_length=1, max_length=MAX_FILTER_ITEMS)] | None = None
    prev_recorded_at: Moment | None = None
    prev_id: UUID | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 100
    ascending: bool = False

    def target_conditions(self) -> Iterator[Q]:
        """One of an event's targets must meet them all. Ids are unique across kinds."""
        for name, values in self:
            if values is None:
                continue
            if name.startswith("target_"):
                yield Q(subject_id__in=values)
            elif name == "within_projects":
                yield Q(project__in=values)
            elif name.startswith("within_"):
                yield Q(subject_id__in=values) | Q(parent_id__in=values)
            elif name == "include_target_types":
                yield Q(kind__in=values)


class EventTargetReply(TypedDict):
    type: Annotated[str, holding(TargetKind)]
    id: UUID
    name: str
    project_id: UUID | None
    project_name: str | None
    is_project_deleted: bool | None


class EventReply(TypedDict):
    id: UUID
    message: str
    recorded_at: datetime
    actor_user_id: UUID | None
    """Null for what the server did by itself."""
    actor_user: str | None
    is_actor_user_deleted: bool | None
    targets: list[EventTargetReply]


@routes.server("events/list")
def list_events(call: Call, body: ListEventsBody) -> list[EventReply]:
    """List a page of the events that the caller may see. One target must meet all the filters."""
    targets = EventTarget.objects.select_related("project").order_by("id")
    events = Event.objects.select_related("actor").prefetch_related(Prefetch("targets", targets))
    if conditions := [*body.target_conditions(), *visible_targets(call.user)]:
        events = events.filter(id__in=EventTarget.objects.filter(*conditions).values("event_id"))
    if body.actors is not None:
        by_users = Q(actor__in=filter(None, body.actors))
        events = events.filter(by_users | Q(actor=None) if None in body.actors else by_users)
    page = page_of(
        events,
        "recorded_at",
        after=body.prev_recorded_at,
        after_id=body.prev_id,
        ascending=body.ascending,
        limit=body.limit,
    )
    return [_present_event(event) for event in page]


def _present_event(event: Event) -> EventReply:
    actor = event.actor
    return {
        "id": event.id,
        "message": event.message,
        "recorded_at": event.recorded_at,
        "actor_user_id": event.actor_id,
        "actor_user": actor.name if actor else None,
        "is_actor_user_deleted": actor.deleted_at is not None if actor else None,
        "targets": [_present_target(target) for target in event.targets.all()],
    }


def _present_target(target: EventTarget) -> EventTargetReply:
    project = target.project
    return {
        "type": target.kind,
        "id": target.subject_id,
        "name": target.name,
        "project_id": target.project_id,
        "project_name": project.name if project else None,
        "is_project_deleted": project.deleted_at is not None if project else None,
    }
