"""What a receiver gets: an event with its facts as fields, or as a Slack message."""

import html
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from typing_extensions import TypedDict

from dstackd.core.models import Event, EventTarget, TargetKind, User
from dstackd.webhooks.models import Format, Webhook
from fleets.models import Instance
from runs.models import Job, Run

_ENDINGS = ("terminating", "terminated", "done", "failed", "aborted")


class WebhookTarget(TypedDict):
    type: str
    id: str
    name: str
    parent_id: str | None
    project_name: str | None


class WebhookEvent(TypedDict):
    id: str
    message: str
    project_name: str | None
    actor: str | None
    targets: list[WebhookTarget]
    status: str | None
    previous_status: str | None
    user: str | None
    termination_reason: str | None
    exit_status: int | None


class WebhookPayload(TypedDict):
    type: str
    timestamp: str
    data: WebhookEvent


def describe_events(targets: dict[Event, list[EventTarget]]) -> dict[Event, WebhookPayload]:
    """In a fixed number of queries. An event is about its first target."""
    facts = dict(_load_facts([first for first, *_ in targets.values()]))
    return {event: _describe(event, own, facts.get(own[0].subject_id, {})) for event, own in targets.items()}


def describe_test(webhook: Webhook, event_id: UUID, actor: User, now: datetime) -> WebhookPayload:
    event = Event(id=event_id, recorded_at=now, actor=actor, message=f"A test of webhook '{webhook}'")
    payload = _describe(event, [], {})
    payload["data"]["project_name"] = webhook.project.name if webhook.project else None
    return payload


def render(payload: WebhookPayload, shape: str, *, indent: int | None = None) -> bytes:
    body = _for_slack(payload["data"]) if shape == Format.SLACK else payload
    return json.dumps(body, indent=indent, ensure_ascii=False).encode()


def _describe(event: Event, targets: Sequence[EventTarget], facts: dict[str, Any]) -> WebhookPayload:
    described = [_describe_target(target) for target in targets]
    ending = facts if event.status in _ENDINGS else {}  # The row may have gone further since.
    return {
        "type": f"{targets[0].kind}.{event.status or 'event'}" if targets else "webhook.test",
        "timestamp": event.recorded_at.isoformat(),
        "data": {
            "id": str(event.id),
            "message": event.message,
            "project_name": described[0]["project_name"] if described else None,
            "actor": event.actor.name if event.actor else None,
            "targets": described,
            "status": event.status or None,
            "previous_status": event.previous_status or None,
            "user": facts.get("user"),
            "termination_reason": ending.get("reason") or None,
            "exit_status": ending.get("exit_status"),
        },
    }


def _describe_target(target: EventTarget) -> WebhookTarget:
    return {
        "type": target.kind,
        "id": str(target.subject_id),
        "name": target.name,
        "parent_id": str(target.parent_id) if target.parent_id else None,
        "project_name": target.project.name if target.project else None,
    }


def _load_facts(targets: Sequence[EventTarget]) -> Iterator[tuple[UUID, dict[str, Any]]]:
    ids = defaultdict(set)
    for target in targets:
        ids[target.kind].add(target.subject_id)
    runs = Run.objects.filter(id__in=ids[TargetKind.RUN])
    for run_id, user, reason in runs.values_list("id", "user__name", "reason"):
        yield run_id, {"user": user, "reason": reason}
    jobs = Job.objects.filter(id__in=ids[TargetKind.JOB])
    for job_id, user, reason, status in jobs.values_list("id", "run__user__name", "reason", "exit_status"):
        yield job_id, {"user": user, "reason": reason, "exit_status": status}
    instances = Instance.objects.filter(id__in=ids[TargetKind.INSTANCE])
    for instance_id, reason in instances.values_list("id", "termination_reason"):
        yield instance_id, {"reason": reason}


def _for_slack(event: WebhookEvent) -> dict[str, object]:
    """Slack reads `<…>` as a mention or a link even with its formatting off, unless that is escaped."""
    about = [f"{target['type']} {target['name']}" for target in event["targets"]]
    where = f" in {event['project_name']}" if event["project_name"] else ""
    owner = f" of {event['user']}" if event["user"] else ""
    actor = f" (by {event['actor']})" if event["actor"] else ""
    text = f"{', '.join(about) or 'dstackd'}{owner}{where}: {event['message']}{actor}"
    return {
        "text": html.escape(text, quote=False),
        "mrkdwn": False,
        "link_names": False,
        "unfurl_links": False,
        "unfurl_media": False,
    }
