"""What admins do to webhooks. No project means the whole server, whose webhooks are for global admins."""

from collections.abc import Collection, Sequence
from uuid import UUID, uuid4

from django.db import IntegrityError
from django.db.models import QuerySet
from django.utils import timezone

from dstackd.core.access import projects_of, require_global_admin
from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.encryption import encrypt
from dstackd.core.errors import AlreadyExists, Forbidden, NotFound, Refused
from dstackd.core.models import Project, ProjectRole, User
from dstackd.core.names import USER_NAME
from dstackd.core.nudges import Task
from dstackd.webhooks.admission import admit_filters, admit_url
from dstackd.webhooks.collecting import last_target_id, trim_backlog
from dstackd.webhooks.models import Delivery, DeliveryStatus, Format, Webhook
from dstackd.webhooks.payloads import describe_test
from dstackd.webhooks.signatures import new_secret

MAX_WEBHOOKS = 20


def webhooks_of(project: Project | None, actor: User) -> QuerySet[Webhook]:
    if project is None:
        require_global_admin(actor)
    elif not projects_of(actor, ProjectRole.ADMIN).filter(id=project.id).exists():
        raise Forbidden(f"This takes the role '{ProjectRole.ADMIN}' in project '{project}'.")
    return Webhook.objects.filter(project=project)


def get_webhook(project: Project | None, name: str, actor: User, *, lock: bool = False) -> Webhook:
    webhooks = webhooks_of(project, actor).filter(name=name)
    for webhook in webhooks.select_for_update() if lock else webhooks:
        return webhook
    raise NotFound(f"Webhook '{name[:250]}' does not exist {_place(project)}.")


def create_webhook(
    project: Project | None,
    name: str,
    url: str,
    *,
    format: Format = Format.JSON,
    kinds: Sequence[str] = (),
    statuses: Sequence[str] = (),
    actor: User,
) -> tuple[Webhook, str]:
    """Return it with its secret, which is never shown again."""
    others, secret = webhooks_of(project, actor), new_secret()
    USER_NAME.check("webhook", name)
    webhook = Webhook(
        project=project,
        name=name,
        format=format,
        **admit_filters(kinds, statuses, has_project=project is not None),
        encrypted_url=encrypt(admit_url(url)),
        encrypted_secret=encrypt(secret),
        starts_after=last_target_id(),
    )
    try:
        with atomic_changes(actor) as changes:
            if project is not None:
                lock_project(project)
            if others.count() >= MAX_WEBHOOKS:
                raise Refused(
                    f"There are {MAX_WEBHOOKS} webhooks {_place(project)}, the limit. Delete one first."
                )
            _record(changes, changes.create(webhook), "created", actor)
    except IntegrityError:
        raise AlreadyExists(f"Webhook '{name}' exists already {_place(project)}. Use another name.") from None
    return webhook, secret


def update_webhook(
    project: Project | None,
    name: str,
    *,
    url: str | None = None,
    format: Format | None = None,
    kinds: Sequence[str] | None = None,
    statuses: Sequence[str] | None = None,
    is_active: bool | None = None,
    actor: User,
) -> Webhook:
    """What is None stays as it is."""
    get_webhook(project, name, actor)  # Only those who may edit it get a name looked up.
    encrypted_url = None if url is None else encrypt(admit_url(url))
    with atomic_changes(actor) as changes:
        webhook = get_webhook(project, name, actor, lock=True)
        filters = admit_filters(
            webhook.kinds if kinds is None else kinds,
            webhook.statuses if statuses is None else statuses,
            has_project=project is not None,
        )
        webhook.kinds, webhook.statuses = filters["kinds"], filters["statuses"]
        webhook.format = format or webhook.format
        is_resuming = is_active and not webhook.is_active
        if is_resuming:
            webhook.starts_after = last_target_id()
        if is_resuming or encrypted_url:
            webhook.failures, webhook.error, webhook.resume_at = 0, "", timezone.now()
        webhook.encrypted_url = encrypted_url or webhook.encrypted_url
        webhook.is_active = webhook.is_active if is_active is None else is_active
        webhook.save()
        _record(changes, webhook, "updated" if webhook.is_active else "updated, and is switched off", actor)
        return webhook


def rotate_secret(project: Project | None, name: str, *, actor: User) -> tuple[Webhook, str]:
    """For a day the former secret signs too, so that the receiver can change over."""
    secret = new_secret()
    with atomic_changes(actor) as changes:
        webhook = get_webhook(project, name, actor, lock=True)
        webhook.encrypted_former_secret, webhook.encrypted_secret = webhook.encrypted_secret, encrypt(secret)
        webhook.rotated_at = timezone.now()
        webhook.save()
        _record(changes, webhook, "has a new secret", actor)
    return webhook, secret


def delete_webhooks(project: Project | None, names: Collection[str], *, actor: User) -> None:
    """All of them or none, with their deliveries."""
    with atomic_changes(actor) as changes:
        found = [get_webhook(project, name, actor) for name in set(names)]
        doomed = Webhook.objects.filter(id__in=[webhook.id for webhook in found])
        for webhook in _delete(doomed):
            _record(changes, webhook, "deleted", actor)


def delete_webhooks_with_project(project: Project, **_: object) -> None:
    _delete(project.webhooks.all())


def send_test(project: Project | None, name: str, *, actor: User) -> Delivery:
    with atomic_changes(actor) as changes:
        webhook, event_id, now = _wake(changes, project, name, actor), uuid4(), timezone.now()
        payload = describe_test(webhook, event_id, actor, now)
        delivery = webhook.deliveries.create(
            event_id=event_id, payload=payload, created_at=now, due_at=webhook.created_at
        )
        trim_backlog(webhook.id)
        return delivery


def send_again(project: Project | None, name: str, delivery_ids: Collection[UUID], *, actor: User) -> None:
    """All of them or none, ahead of the backlog. Each keeps its `webhook-id`, and has all attempts afresh."""
    with atomic_changes(actor) as changes:
        webhook = _wake(changes, project, name, actor)
        deliveries = webhook.deliveries.filter(id__in=delivery_ids)
        if missing := set(delivery_ids) - set(deliveries.values_list("id", flat=True)):
            raise NotFound(f"Webhook '{name}' has no delivery {min(missing)}.")
        deliveries.update(status=DeliveryStatus.PENDING, attempts=0, due_at=webhook.created_at)


def _wake(changes: Changes, project: Project | None, name: str, actor: User) -> Webhook:
    webhook = get_webhook(project, name, actor, lock=True)
    if not webhook.is_active:
        raise Refused(f"Webhook '{name}' is switched off. Switch it on first.")
    webhook.resume_at = timezone.now()
    webhook.save(update_fields=["resume_at"])
    changes.nudge(Task.PROCESS_WEBHOOK, webhook.id)
    return webhook


def _delete(webhooks: QuerySet[Webhook]) -> list[Webhook]:
    """Locked first, and in the collector's order, so that it adds no delivery meanwhile."""
    locked = list(webhooks.order_by("id").select_for_update())
    webhooks.delete()
    return locked


def _record(changes: Changes, webhook: Webhook, what: str, actor: User) -> None:
    kind = "Webhook" if webhook.project else "The server's webhook"
    changes.record(f"{kind} '{webhook}' {what}", webhook.project or actor)


def _place(project: Project | None) -> str:
    return f"in project '{project}'" if project else "for the whole server"
