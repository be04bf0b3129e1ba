"""Removing the orphans whose time has come."""

from collections.abc import Sequence
from datetime import datetime
from uuid import UUID

from backends.calls import calling
from backends.errors import BackendError
from backends.models import Account
from backends.protocol import Resource, ResourceKind
from dstackd.core.changes import atomic_changes
from dstackd.core.loops import fan_out
from dstackd.core.nudges import Task
from dstackd.core.text import storable
from fleets.audit.books import load_books
from fleets.audit.orphans import close_orphan
from fleets.decisions.audit import Key, OrphanStatus, Outcome
from fleets.models.audit import Orphan


def remove_due_orphans(account: Account, listed: Sequence[Resource], *, now: datetime) -> None:
    """Only what has just been listed, so only what still carries this server's id."""
    resources = {Key.of(resource): resource for resource in listed}
    stored = Orphan.objects.open().at_provider_of(account)
    due = [orphan for orphan in stored if orphan.key in resources and _is_due(orphan, now)]
    has_news = False
    # An address may not be free before its machine has gone.
    for orphan in sorted(due, key=lambda it: (it.kind != ResourceKind.MACHINE, it.resource_id)):
        if _claim(orphan.id, resources[orphan.key], now=now):
            is_accepted = _remove(account, orphan, resources[orphan.key])
            has_news |= is_accepted and not orphan.is_leaving
    if has_news:  # Confirm it without waiting for the sweep, but never in a loop.
        fan_out(Task.AUDIT_BACKEND, [account.id])


def _is_due(orphan: Orphan, now: datetime) -> bool:
    return orphan.remove_at is not None and (
        orphan.status == OrphanStatus.REMOVING or orphan.remove_at <= now
    )


def _claim(orphan_id: UUID, resource: Resource, *, now: datetime) -> bool:
    """The last look before the call: it may have been kept, or got an owner, while others were removed."""
    with atomic_changes() as changes:
        orphan = Orphan.objects.locked().get(id=orphan_id)
        if not _is_due(orphan, now):
            return False
        if load_books(about=resource).owns(resource):
            close_orphan(changes, orphan, Outcome.OWNED, now=now)
            return False
        if orphan.status == OrphanStatus.FOUND:
            changes.record(f"Removing orphan {orphan}, as its grace period is over", orphan.account)
        orphan.status, orphan.called_at, orphan.error = OrphanStatus.REMOVING, now, ""
        orphan.save()
        return True


def _remove(account: Account, orphan: Orphan, resource: Resource) -> bool:
    """`orphan` is as it was before the claim, with the last try's error."""
    try:
        with calling(account) as backend:
            backend.remove(resource)
    except BackendError as error:
        with atomic_changes() as changes:
            Orphan.objects.filter(id=orphan.id).update(error=storable(str(error)))
            if not orphan.error:
                changes.record(
                    f"Removing orphan {orphan} failed, and is tried again: {error}", orphan.account
                )
        return False
    return True
