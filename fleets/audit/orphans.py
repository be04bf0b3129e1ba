"""An orphan's record, from the audit that finds it to the one that no longer does."""

from collections.abc import Collection, Sequence
from datetime import datetime
from uuid import UUID

from django.db.models import Exists, OuterRef, Q

from backends.models import Account
from backends.protocol import ResourceKind
from dstackd.core.bulk import update_rows
from dstackd.core.changes import Changes, Conflict, atomic_changes
from fleets.audit.accounts import accounts_at
from fleets.audit.books import Sighting
from fleets.decisions.audit import ACCESSORIES, Key, OrphanStatus, Outcome, Verdict
from fleets.models.audit import Orphan

_ENDINGS = {
    Outcome.REMOVED: "was removed",
    Outcome.GONE: "is gone",
    Outcome.OWNED: "belongs to this server again",
    Outcome.UNWATCHED: "is out of sight, as no backend has its region. It may still be billed",
}
_FIELDS = {field.name for field in Orphan._meta.fields if not field.primary_key}


def store_orphans(
    account: Account, verdict: Verdict, sightings: Sequence[Sighting], *, now: datetime
) -> None:
    """`now` is when the listing began: another project's audit may have stored a later one already."""
    with atomic_changes() as changes:
        peers = _hold_provider_account(account)
        listed_ids = [sighting.resource.id for sighting in sightings]
        stored = Orphan.objects.at_provider_of(account).filter(
            Q(closed_at=None) | Q(resource_id__in=listed_ids)
        )
        rows = {row.key: row for row in stored.select_related("account").locked()}
        outdated = {key: row for key, row in rows.items() if (row.closed_at or row.seen_at) <= now}
        for key, row in outdated.items():
            if not row.is_traced and row.account_id not in peers:
                row.account = account
            if row.closed_at is None and (outcome := verdict.outcome_of(key, is_leaving=row.is_leaving)):
                _end(changes, row, outcome, now=now)
        kept_tokens = {row.token for row in rows.values() if _is_kept_machine(row) and row.token}
        for sighting in sightings:
            if (key := Key.of(sighting.resource)) in outdated:
                _see_again(changes, outdated[key], sighting, now=now)
            elif key not in rows:
                rows[key] = changes.create(_new_orphan(account, sighting, kept_tokens, now=now))
                _announce(changes, rows[key])
        update_rows(dict.fromkeys(outdated.values(), _FIELDS))


def close_orphan(changes: Changes, orphan: Orphan, outcome: Outcome, *, now: datetime) -> None:
    """Its row must be locked."""
    _end(changes, orphan, outcome, now=now)
    orphan.save()


def close_unwatched(*, now: datetime) -> None:
    """No audit will ever end the orphans of a provider account that has no backend left."""
    watchers = Account.objects.existing().filter(
        name=OuterRef("backend"), provider_id=OuterRef("provider_id")
    )
    with atomic_changes() as changes:
        for orphan in Orphan.objects.open().filter(~Exists(watchers)).select_related("account").locked():
            close_orphan(changes, orphan, Outcome.UNWATCHED, now=now)


def _hold_provider_account(account: Account) -> Collection[UUID]:
    """Makes the audits of one provider account take turns. Returns the accounts that share it."""
    locked = accounts_at(account.name, account.provider_id).select_for_update(no_key=True)
    configs = dict(locked.values_list("id", "encrypted_config"))
    if configs.get(account.id) != account.encrypted_config:
        raise Conflict(f"backend {account.id}")
    return configs.keys()


def _is_kept_machine(orphan: Orphan) -> bool:
    return orphan.kind == ResourceKind.MACHINE and orphan.state == OrphanStatus.KEPT


def _new_orphan(
    account: Account, sighting: Sighting, kept_tokens: Collection[UUID], *, now: datetime
) -> Orphan:
    resource = sighting.resource
    serves_kept_machine = resource.kind in ACCESSORIES and resource.token in kept_tokens
    orphan = Orphan(
        account_id=sighting.origin_id or account.id,
        is_traced=sighting.origin_id is not None,
        backend=account.name,
        provider_id=account.provider_id,
        kind=resource.kind,
        region=resource.region,
        zone=resource.zone or "",
        resource_id=resource.id,
        created_at=now,
        seen_at=now,
        status=OrphanStatus.KEPT if serves_kept_machine else OrphanStatus.FOUND,
    )
    _describe(orphan, sighting)
    return orphan


def _see_again(changes: Changes, orphan: Orphan, sighting: Sighting, *, now: datetime) -> None:
    orphan.cost, orphan.seen_at = orphan.cost_at(now), now
    _describe(orphan, sighting)
    if orphan.closed_at is not None:
        # It gets a whole grace period again. One list that missed it does not undo a decision to keep it.
        orphan.status = OrphanStatus.KEPT if orphan.status == OrphanStatus.KEPT else OrphanStatus.FOUND
        orphan.created_at, orphan.cost = now, 0
        orphan.closed_at, orphan.outcome, orphan.called_at, orphan.error = None, "", None, ""
        _announce(changes, orphan)


def _describe(orphan: Orphan, sighting: Sighting) -> None:
    resource = sighting.resource
    # Of two projects that see it, one may have no offers to tell the price by.
    if sighting.price is not None or resource.is_stopped != orphan.is_stopped:
        orphan.price = sighting.price
    orphan.token, orphan.is_stopped = resource.token, resource.is_stopped
    orphan.instance_type = resource.instance_type or ""


def _announce(changes: Changes, orphan: Orphan) -> None:
    price = "an unknown price" if orphan.price is None else f"${orphan.price:.4f} an hour"
    at = orphan.remove_at
    fate = f"It is removed after {at:%Y-%m-%d %H:%M} UTC, unless it is kept" if at else "It is left as it is"
    changes.record(f"Orphan found: {orphan}, at {price}. {fate}", orphan.account)


def _end(changes: Changes, orphan: Orphan, outcome: Outcome, *, now: datetime) -> None:
    orphan.cost = orphan.cost_at(now)
    orphan.closed_at, orphan.outcome = now, outcome
    changes.record(f"Orphan {orphan} {_ENDINGS[outcome]}", orphan.account)
