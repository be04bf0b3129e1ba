"""Running jobs follow their host's price."""

from collections.abc import Sequence
from datetime import datetime

from dstackd.core.changes import Changes
from fleets.models import Instance
from runs.models import Job
from runs.placements import with_price


def reprice_jobs(changes: Changes, instances: Sequence[Instance], now: datetime, **_: object) -> None:
    """What a job has cost so far stays. No decision rests on this, so its run's version is not raised."""
    hosts = {host.id: host for host in instances}
    jobs = Job.objects.filter(allocation__instance__in=hosts, allocation__released_at=None)
    for job in jobs.select_related("allocation").order_by("id").select_for_update(no_key=True, of=["self"]):
        assert job.allocation is not None
        host = hosts[job.allocation.instance_id]
        assert host.total_blocks is not None
        price = host.hourly_price * len(job.allocation.blocks) / host.total_blocks
        correction = job.cost_correction + (job.price - price) * job.held_hours(now)
        changes.update(
            job, price=price, cost_correction=correction, placement=with_price(job.placement, price)
        )
