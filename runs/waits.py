"""Tells waiting jobs what they wait for. Only what has changed is written."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from datetime import datetime
from functools import reduce
from operator import or_
from uuid import UUID

from django.db import transaction
from django.db.models import Q

from runs.decisions.seats import NoRoom, Outlook
from runs.decisions.standing import Owner
from runs.models import Job
from runs.queue import Entry

_LANES_AT_ONCE = 200  # SQLite takes only so many conditions.


def explain_waits(waits: Mapping[Entry, NoRoom], *, now: datetime) -> None:
    """One whose launch has just failed goes on saying that."""
    told = {entry: refusal for entry, refusal in waits.items() if not entry.is_paused}
    _tell_tails(told, now)
    news: defaultdict[tuple[str, bool], list[Entry]] = defaultdict(list)
    for entry, refusal in told.items():
        if (entry.waits_for, entry.is_reserving) != (refusal.message, refusal.reserves):
            news[refusal.message, refusal.reserves].append(entry)
    for (message, reserves), entries in news.items():
        other_nodes = Q(run__in=[entry.run_id for entry in entries], job_num__gt=0)
        _write(Q(id__in=[entry.job_id for entry in entries]) | other_nodes, now, message, reserves=reserves)


def _tell_tails(told: Mapping[Entry, NoRoom], now: datetime) -> None:
    """Those behind the head wait for the same as the last of their lane in it."""
    lasts = {_lane_of(entry): entry for entry in sorted(told, key=lambda entry: entry.place)}
    stale: defaultdict[tuple[str, Owner], list[Entry]] = defaultdict(list)
    for entry in lasts.values():
        refusal = told[entry]
        # Some may have been in a longer head, and still have a detail that is no longer true.
        is_news = entry.lane_has_untold or entry.waits_for not in (refusal.why, refusal.message)
        if is_news and entry.has_followers and refusal.outlook is not Outlook.STARTING:
            stale[refusal.why, entry.owner].append(entry)
    head_ids: defaultdict[Owner, list[UUID]] = defaultdict(list)
    for entry in told if stale else ():
        head_ids[entry.owner].append(entry.job_id)
    for (why, owner), entries in stale.items():
        for start in range(0, len(entries), _LANES_AT_ONCE):
            _write(_behind(owner, entries[start : start + _LANES_AT_ONCE], head_ids[owner]), now, why)


def _lane_of(entry: Entry) -> Hashable:
    return entry.owner, entry.shape, entry.time_limit, entry.rank.is_firm


def _behind(owner: Owner, entries: Sequence[Entry], head_ids: Collection[UUID]) -> Q:
    lanes = (
        Q(
            shape=entry.shape[0],
            run__fleet=entry.shape[1].fleet_id,
            time_limit=entry.time_limit,
            is_preemptible=not entry.rank.is_firm,
        )
        for entry in entries
    )
    return Q(project=owner.project_id, run__user=owner.user_id) & reduce(or_, lanes) & ~Q(id__in=head_ids)


def _write(which: Q, now: datetime, message: str, *, reserves: bool = False) -> None:
    jobs = Job.objects.waiting().filter(which).exclude(launch_after__gt=now)
    untold = jobs.exclude(waits_for=message, is_reserving=reserves)
    with transaction.atomic():
        ids = untold.unlocked().values("id")
        Job.objects.filter(id__in=ids).update(waits_for=message, is_reserving=reserves)
