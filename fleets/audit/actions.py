from collections.abc import Collection, Iterable, Sequence
from uuid import UUID

from django.db.models import Exists, OuterRef, Q

from backends.matching import is_among
from backends.models import Account
from backends.protocol import ResourceKind
from dstackd.core.changes import atomic_changes
from dstackd.core.errors import Forbidden, Refused
from dstackd.core.loops import fan_out
from dstackd.core.models import Member, ProjectRole, User
from dstackd.core.nudges import Task
from fleets.audit.accounts import accounts_at, regions_of_peers
from fleets.decisions.audit import ACCESSORIES, OrphanStatus, reaches
from fleets.models.audit import Orphan

MAX_NAMED = 5


def start_audits(accounts: Iterable[Account]) -> None:
    fan_out(Task.AUDIT_BACKEND, [account.id for account in accounts])


def keep_orphans(ids: Collection[UUID], *, actor: User) -> Sequence[Orphan]:
    """Spare them for good, a machine with its accessories. Returns those that are orphans still."""
    with atomic_changes(actor) as changes:
        orphans = _hold(ids, actor)
        for orphan in orphans:
            if orphan.is_leaving:
                raise Refused(f"The {orphan} cannot be kept: its provider has been asked to remove it.")
            if orphan.status != OrphanStatus.KEPT:
                orphan.status = OrphanStatus.KEPT
                orphan.save()
                changes.record(f"Orphan {orphan} is kept", orphan.account)
    return orphans


def remove_orphans(ids: Collection[UUID], *, actor: User) -> Sequence[Orphan]:
    """End their grace period, and that of a machine's accessories. Returns those that are orphans still."""
    with atomic_changes(actor) as changes:
        orphans = _hold(ids, actor)
        for orphan in orphans:
            if orphan.kind == ResourceKind.VOLUME:
                raise Refused(
                    f"The {orphan} holds data, so the audit never deletes it. Delete it at its provider, "
                    "or register it as a volume with `volume_id`."
                )
            if orphan.status != OrphanStatus.REMOVING:
                orphan.status = OrphanStatus.REMOVING
                orphan.save()
                changes.record(f"Removing orphan {orphan}", orphan.account)
        for backend, provider_id in {(orphan.backend, orphan.provider_id) for orphan in orphans}:
            for account in accounts_at(backend, provider_id):
                changes.nudge(Task.AUDIT_BACKEND, account.id)
    return orphans


def refuse_while_it_has_orphans(account: Account, kept_regions: Collection[str] | None, **_: object) -> None:
    """Call before `account` is deleted or changed. With `kept_regions` None, it will reach no region."""
    doomed = Orphan.objects.open().at_provider_of(account)
    doomed = doomed.exclude(kind=ResourceKind.VOLUME).exclude(status=OrphanStatus.KEPT)
    peers = regions_of_peers(account)
    dropped = [
        region
        for region in set(doomed.values_list("region", flat=True))
        if not is_among(region, kept_regions or ()) and not any(reaches(it, region) for it in peers)
    ]
    stranded = doomed.filter(region__in=dropped).order_by("resource_id")
    if count := stranded.count():
        names = [str(orphan) for orphan in stranded.shown_to(account.project_id)[:MAX_NAMED]]
        if count > len(names):
            names.append(f"{count - len(names)} {'more' if names else 'of other projects'}")
        raise Refused(
            f"The backend '{account}' has orphans that nothing else could remove: {', '.join(names)}. "
            "Wait until the audit has removed them, or keep or remove them under Orphans in the admin."
        )


def _hold(ids: Collection[UUID], actor: User) -> list[Orphan]:
    rows = Orphan.objects.open()
    machines = rows.filter(id__in=ids, kind=ResourceKind.MACHINE, token=OuterRef("token"))
    is_their_accessory = Q(Exists(machines.filter(provider_id=OuterRef("provider_id"))), kind__in=ACCESSORIES)
    orphans = list(rows.filter(Q(id__in=ids) | is_their_accessory).select_related("account").locked())
    if not actor.is_global_admin:
        _require_say_over(orphans, actor)
    return orphans


def _require_say_over(orphans: Iterable[Orphan], user: User) -> None:
    """One of unknown origin may be doing the work of any project in its provider account."""
    own = set(Member.objects.filter(user=user, role=ProjectRole.ADMIN).values_list("project", flat=True))
    for orphan in orphans:
        accounts = [orphan.account] if orphan.is_traced else accounts_at(orphan.backend, orphan.provider_id)
        if not own.issuperset(account.project_id for account in accounts):
            raise Forbidden(
                f"The {orphan} may belong to another project that uses the same account at "
                f"{orphan.backend}. This takes an admin of all such projects, or a global admin."
            )
