"""Cordons and drains. They are here, above `fleets`, as a preview tells of runs."""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from django.utils import timezone
from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.api.routes import ADMINS, READERS, ProjectCall, Routes
from dstackd.core.api.wire import MAX_LIST_ITEMS, Body
from fleets.maintenance import cordon_hosts, drain_hosts, uncordon_hosts
from fleets.statuses import CordonState, Drain
from runs.decisions.drains import Fate
from runs.maintenance.preview import preview_drain

routes = Routes()


class HostsBody(Body):
    ids: Annotated[list[UUID], Field(min_length=1, max_length=MAX_LIST_ITEMS)]


class CordonBody(HostsBody):
    reason: str


class PreviewDrainBody(HostsBody):
    requeue_all: bool = False

    @property
    def drain(self) -> Drain:
        return Drain.ALL if self.requeue_all else Drain.MOVABLE


class DrainBody(CordonBody, PreviewDrainBody):
    pass


class CordonReply(TypedDict):
    id: UUID
    name: str
    state: CordonState
    reason: str
    cordoned_at: datetime


class MoveReply(TypedDict):
    instance_name: str
    project_name: str
    run_id: UUID
    run_name: str
    job_name: str
    user: str
    action: Fate
    has_room: bool | None
    """Null for a job that needs none."""
    room: str | None
    """Where it would go, or why there is no room."""


@routes.project("instances/cordon", ADMINS)
def cordon(call: ProjectCall, body: CordonBody) -> None:
    """Give these instances no new jobs. Those that they have go on."""
    cordon_hosts(call.project, body.ids, body.reason, actor=call.user)


@routes.project("instances/drain", ADMINS)
def drain(call: ProjectCall, body: DrainBody) -> None:
    """Cordon these instances, replace their services' replicas, and requeue their preemptible runs.

    With `requeue_all`, other tasks and dev environments are requeued too.
    """
    drain_hosts(call.project, body.ids, body.reason, body.drain, actor=call.user)


@routes.project("instances/preview_drain", ADMINS)
def preview(call: ProjectCall, body: PreviewDrainBody) -> list[MoveReply]:
    """List the jobs of these instances, with what a drain would do to each. It changes nothing."""
    return [
        {
            "instance_name": move.instance_name,
            "project_name": move.job.project.name,
            "run_id": move.job.run_id,
            "run_name": move.job.run.name,
            "job_name": move.job.name,
            "user": move.job.run.user.name,
            "action": move.fate,
            "has_room": move.has_room,
            "room": move.room or None,
        }
        for move in preview_drain(call.project, body.ids, body.drain, now=timezone.now())
    ]


@routes.project("instances/uncordon", ADMINS)
def uncordon(call: ProjectCall, body: HostsBody) -> None:
    """End these instances' cordons and drains."""
    uncordon_hosts(call.project, body.ids, actor=call.user)


@routes.project("instances/list_cordoned", READERS)
def list_cordoned(call: ProjectCall) -> list[CordonReply]:
    """List the project's cordoned instances. One that is `drained` has no job left."""
    hosts = call.project.instances.in_service().filter(cordoned_at__isnull=False).order_by("name")
    return [
        {
            "id": it.id,
            "name": it.name,
            "state": state,
            "reason": it.cordon_reason,
            "cordoned_at": it.cordoned_at,
        }
        for it in hosts
        if it.cordoned_at and (state := it.cordon_state)
    ]
