"""Keeps a cloud fleet at its size. Each function takes a fleet whose row its caller has locked."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from backends.offers import Offer
from dstackd.core.changes import Changes
from fleets.cloud.budgets import may_grow
from fleets.cloud.clusters import load_cluster
from fleets.cloud.market import load_market
from fleets.cloud.steps import add_cloud_instances
from fleets.decisions.requisitions import Requisition, Terms
from fleets.decisions.sizing import Member, decide_missing, decide_retirements, pause_before_top_up
from fleets.instances import begin_termination, follow_requested_blocks
from fleets.models import Fleet, Instance
from fleets.statuses import READY_STATUSES, FleetStatus, InstanceStatus

SAFETY_INTERVAL = timedelta(minutes=1)  # What a lost nudge can cost.
STEADY_AFTER = timedelta(minutes=5)  # Replacements that last this long end a run of top-ups.


def follow_terms(changes: Changes, fleet: Fleet, *, now: datetime) -> None:
    """For a fleet that has just been applied: grow it to its target at once."""
    instances = list(fleet.instances.existing().locked())
    for instance in instances:
        if not instance.termination_reason and not _mismatch(fleet.terms, instance):
            changes.update(instance, requested_blocks=fleet.terms.blocks)
            follow_requested_blocks(changes, instance)
    _retire(changes, fleet, instances, now)
    changes.update(fleet, withheld_size=None)
    _grow(changes, fleet, instances, fleet.terms.nodes.target, now)
    changes.update(fleet, top_up_count=0, top_up_at=None, is_autocreated=False, due_at=now)


def keep_up(changes: Changes, fleet: Fleet, *, now: datetime) -> datetime | None:
    """Retire and top up. Return when to look again."""
    instances = list(fleet.instances.existing().locked())
    if fleet.is_autocreated and not instances:
        changes.transition(fleet, FleetStatus.TERMINATING, why="auto-created, and empty")
        return now
    retires_at = _retire(changes, fleet, instances, now)
    is_watched = instances or fleet.terms.nodes.min or fleet.withheld_size
    if not (fleet.withheld_size and _grow(changes, fleet, instances, fleet.withheld_size, now)):
        _top_up(changes, fleet, instances, now)
    due = [retires_at, fleet.top_up_at, now + SAFETY_INTERVAL if is_watched else None]
    return min((moment for moment in due if moment and moment > now), default=None)


def _retire(changes: Changes, fleet: Fleet, instances: Sequence[Instance], now: datetime) -> datetime | None:
    """Return when the next instance will have been idle for too long."""
    serving = {instance.id: instance for instance in instances if not instance.termination_reason}
    members = {known: _as_member(fleet.terms, instance) for known, instance in serving.items()}
    for known, reason in decide_retirements(list(members.values()), fleet.terms.nodes, now=now).items():
        why = f"It {mismatch}." if (mismatch := members.pop(known).mismatch) else ""
        begin_termination(changes, serving[known], reason, why, now=now)
    return min((at for member in members.values() if (at := member.retires_at) and at > now), default=None)


def _top_up(changes: Changes, fleet: Fleet, instances: Sequence[Instance], now: datetime) -> None:
    least = fleet.terms.nodes.min
    if sum(not (instance.termination_reason or instance.cordoned_at) for instance in instances) >= least:
        steady = [
            row for row in instances if row.status in READY_STATUSES and now - row.created_at >= STEADY_AFTER
        ]
        changes.update(fleet, top_up_at=None, top_up_count=0 if len(steady) >= least else fleet.top_up_count)
    elif fleet.top_up_at is None:
        changes.update(fleet, top_up_at=now + pause_before_top_up(fleet.top_up_count))
    elif fleet.top_up_at <= now and _grow(changes, fleet, instances, least, now):
        changes.update(fleet, top_up_at=None, top_up_count=fleet.top_up_count + 1)


def _grow(changes: Changes, fleet: Fleet, instances: Sequence[Instance], size: int, now: datetime) -> bool:
    leaving = sum(bool(instance.termination_reason) for instance in instances)
    cordoned = sum(instance.cordon_state is not None for instance in instances)
    missing = decide_missing(
        size, fleet.terms.nodes, in_service=len(instances) - leaving, leaving=leaving, cordoned=cordoned
    )
    offer = _cheapest_offer(fleet, now) if missing else None
    if not may_grow(changes, fleet, size, missing, offer, now=now) or not missing:
        return False
    add_cloud_instances(changes, fleet, [(Requisition(), offer)] * missing, now=now)
    return True


def _cheapest_offer(fleet: Fleet, now: datetime) -> Offer | None:
    wish = fleet.terms.wish(Requisition(), near=load_cluster(fleet).place)
    cheapest = next(load_market(fleet.project_id, now=now).search(wish).available(), None)
    return cheapest.offer if cheapest else None


def _as_member(terms: Terms, instance: Instance) -> Member:
    is_cordoned = instance.cordoned_at is not None
    if instance.status != InstanceStatus.IDLE or instance.held_for:
        is_ready = instance.status in READY_STATUSES
        return Member(
            instance.id, instance.number, is_ready, bool(instance.held_for), is_cordoned=is_cordoned
        )
    return Member(
        instance.id,
        instance.number,
        # A machine that only `nodes.min` has kept must not be lost, with its disk, the moment it is cordoned.
        idle_since=max(filter(None, [instance.idle_since, instance.cordoned_at]), default=None),
        idle_limit=terms.idle_limit(instance.requested),
        mismatch=_mismatch(terms, instance),
        has_trouble=instance.trouble is not None,
        is_cordoned=is_cordoned,
    )


def _mismatch(terms: Terms, instance: Instance) -> str | None:
    offer = instance.offer
    return None if offer is None or instance.status == InstanceStatus.PENDING else terms.mismatch(offer)
