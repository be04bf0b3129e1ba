"""Finds the hosts on which jobs keep failing to start."""

from collections.abc import Sequence
from datetime import datetime
from uuid import UUID

from django.db.models import Max

from dstackd.core.changes import atomic_changes
from fleets.decisions.cordons import FAILURE_WINDOW, StartFailure, is_hosts_fault
from fleets.maintenance import cordon_if_suspect
from fleets.models import Fleet, Instance
from runs.models import Job


def judge_hosts(jobs: Sequence[Job], *, now: datetime) -> None:
    """Call after the pass at `now` has committed: it locks instances, and fleets are locked before those."""
    ended = (job.allocation for job in jobs if job.allocation and job.finished_at == now)
    for instance_id in {it.instance_id for it in ended if is_hosts_fault(it.ending, it.message)}:
        with atomic_changes() as changes:
            Fleet.objects.locked().only("id").get(instances=instance_id)
            host = Instance.objects.locked().get(id=instance_id)
            cordon_if_suspect(changes, host, _load_failures(host.id, _counted_from(host, now)), now=now)


def _counted_from(host: Instance, now: datetime) -> datetime:
    last_start = host.allocations.aggregate(at=Max("started_at"))["at"]
    return max(filter(None, [now - FAILURE_WINDOW, host.excused_at, last_start]))


def _load_failures(instance_id: UUID, since: datetime) -> list[StartFailure]:
    """The latest first."""
    ended = Job.objects.filter(allocation__instance=instance_id, finished_at__gt=since).order_by(
        "-finished_at"
    )
    rows = ended.values_list("run__user_id", "allocation__ending", "allocation__message")
    return [
        StartFailure(user_id, message) for user_id, ending, message in rows if is_hosts_fault(ending, message)
    ]
