"""Stores what a keeper reports. Each row has a transaction of its own, so that runs cannot deadlock it."""

from datetime import datetime, timedelta
from uuid import UUID

from django.conf import settings

from dstackd.core.changes import atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.text import storable
from fleets.gateways.keeper.protocol import Report, SiteReport
from fleets.gateways.plans import Intent
from fleets.models.gateways import Gateway, Site, Upstream
from fleets.traffic import record_requests


def store_report(gateway: Gateway, intent: Intent, report: Report, *, gap: timedelta, now: datetime) -> None:
    """`gap` is the time since the last, as far as it counts against a replica that cannot be reached."""
    told = {UUID(site_id): site for site_id, site in report["sites"].items()}
    counts = {owner_id: site["requests"] for owner_id, site in told.items() if site["requests"]}
    awaited = [owner_id for owner_id, site in told.items() if site["is_awaited"]]
    if counts or awaited:
        record_requests(counts, unserved=awaited, now=now)
    Gateway.objects.filter(id=gateway.id).update(reported_at=now)
    sites = {site.id: site for site in intent.sites}
    for site in intent.sites:
        _store_site(site, told[site.id])
    for upstream in intent.upstreams:
        replica = report["replicas"].get(upstream.pk.hex)
        if not upstream.is_wanted and replica is None:
            note_departure(upstream)
        elif upstream.is_wanted and not upstream.has_failed and upstream.owner_id in sites:
            site = sites[upstream.owner_id]
            is_serving = replica is not None and replica["is_serving"] and told[site.id]["is_ready"]
            problem = storable(replica["problem"]) if replica else upstream.problem
            # After a change of address no certificate can be had for a while, which is no replica's fault.
            problem = problem or ("" if site.was_ready else site.problem)
            _store_upstream(gateway, upstream, is_serving=is_serving, problem=problem, gap=gap)


def note_machine_lost(gateway: Gateway) -> None:
    for upstream in gateway.upstreams.filter(has_left=False):
        if not upstream.is_wanted:
            note_departure(upstream)
        elif upstream.is_serving:
            _store_upstream(gateway, upstream, is_serving=False, problem="", gap=timedelta())


def note_departure(upstream: Upstream) -> None:
    with atomic_changes() as changes:
        Upstream.objects.filter(pk=upstream.pk).update(has_left=True, is_serving=False)
        changes.nudge(Task.PROCESS_GATEWAY, upstream.pk)
        changes.nudge(Task.PROCESS_RUN, upstream.owner_id)


def _store_site(site: Site, told: SiteReport) -> None:
    seen = (site.was_ready, site.problem)
    site.was_ready, site.problem = site.was_ready or told["is_ready"], storable(told["problem"])
    if seen != (site.was_ready, site.problem):
        Site.objects.filter(id=site.id).update(was_ready=site.was_ready, problem=site.problem)


def _store_upstream(
    gateway: Gateway, upstream: Upstream, *, is_serving: bool, problem: str, gap: timedelta
) -> None:
    if not problem and (is_serving, problem) == (upstream.is_serving, upstream.problem):
        return
    failing_for = upstream.failing_for + gap if problem else timedelta()
    has_failed = failing_for >= settings.HOST_TIMEOUT
    with atomic_changes() as changes:
        Upstream.objects.filter(pk=upstream.pk).update(
            is_serving=is_serving, problem=problem, failing_for=failing_for, has_failed=has_failed
        )
        if problem and not upstream.failing_for:
            changes.record(f"Replica {upstream.pk} cannot be served. {problem}", gateway)
        if has_failed or is_serving != upstream.is_serving:
            changes.nudge(Task.PROCESS_RUN, upstream.owner_id)
