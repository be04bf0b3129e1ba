"""One account's audit: list, compare both ways, write, remove."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from uuid import UUID

from backends.calls import calling
from backends.capabilities import Volumes
from backends.errors import BackendError
from backends.models import Account
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.text import storable
from fleets.audit.accounts import regions_of_peers
from fleets.audit.books import load_books, trace
from fleets.audit.orphans import store_orphans
from fleets.audit.removal import remove_due_orphans
from fleets.decisions.audit import Entry, Sight, decide_audit, decide_missing_volumes
from fleets.models import Instance
from fleets.models.audit import Audit, Orphan
from fleets.models.volumes import Volume


def audit_account(account_id: UUID, *, now: datetime) -> None:
    account = Account.objects.existing().filter(id=account_id).first()
    if account is None:
        return
    try:
        sight = _look(account, now=now)
    except BackendError as error:
        with atomic_changes() as changes:
            _note_audit(changes, account, str(error), now=now)
        return
    verdict = decide_audit(sight, {orphan.key for orphan in Orphan.objects.open().at_provider_of(account)})
    store_orphans(account, verdict, trace(account, verdict.orphans), now=now)
    _have_machines_checked(verdict.doubted_launches, now=now)
    presence = {volume.token: _exists(account, volume) for volume in verdict.unlisted_volumes}
    with atomic_changes() as changes:
        unseen = "; ".join(f"{region}: {why}" for region, why in sorted(sight.inventory.unseen.items()))
        _note_missing_volumes(changes, _note_audit(changes, account, unseen, now=now), sight, presence)
    remove_due_orphans(account, verdict.orphans, now=now)


def _look(account: Account, *, now: datetime) -> Sight:
    """A row is committed before its resource exists, so only a reading after the list has every owner.

    And only a resource that was known before the list has to be in it.
    """
    before = load_books()
    with calling(account) as backend:
        regions, inventory = backend.config.regions, backend.inventory()
    after = load_books(closed_since=now)
    return Sight(account.id, regions, before, inventory, after, regions_of_peers(account))


def _have_machines_checked(launches: Sequence[Entry], *, now: datetime) -> None:
    """A list can lag. Whether a machine has vanished, its own loop decides, by asking for it alone."""
    doubted = Instance.objects.filter(launches__in=[it.token for it in launches], launches__closed_at=None)
    with atomic_changes() as changes:
        for instance in doubted.existing().locked():
            changes.update(instance, machine_due_at=now)
            changes.nudge(Task.PROCESS_MACHINE, instance.id)


def _exists(account: Account, volume: Entry) -> bool | None:
    """A disk without this server's tags, as a registered one, is in no inventory. None: no answer."""
    try:
        with calling(account) as backend:
            if not isinstance(backend, Volumes):
                return None
            return backend.find_volume(volume.region, disk_id=volume.resource_id) is not None
    except BackendError:
        return None


def _note_audit(changes: Changes, account: Account, error: str, *, now: datetime) -> Audit:
    audit, _ = Audit.objects.select_for_update().get_or_create(account=account)
    if bool(error) != bool(audit.error):
        changes.record(f"The audit is incomplete: {error}" if error else "The audit is whole again", account)
    audit.tried_at, audit.error = now, storable(error)
    audit.whole_at = audit.whole_at if error else now
    audit.save()
    return audit


def _note_missing_volumes(
    changes: Changes, audit: Audit, sight: Sight, presence: Mapping[UUID, bool | None]
) -> None:
    was_missing = set(map(UUID, audit.missing_volume_ids))
    missing = decide_missing_volumes(sight, presence, was_missing)
    volumes = Volume.objects.existing().filter(id__in=missing, is_deleting=False).order_by("id")
    for volume in volumes:
        if volume.id not in was_missing:
            changes.record(f"The volume's disk {volume.disk_id} is missing in {volume.region}", volume)
    audit.missing_volume_ids = [str(volume.id) for volume in volumes]
    audit.save()
