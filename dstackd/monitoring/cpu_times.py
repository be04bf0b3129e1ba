"""Each job's CPU time so far. Hosts report a rate, and its samples are pruned, so their sum is kept."""

from datetime import UTC, datetime
from uuid import UUID

from django.conf import settings
from django.db.models import Max, OuterRef, QuerySet, Subquery, Sum, Value
from django.db.models.functions import Coalesce

from dstackd.monitoring.models import CpuTime
from fleets.models import UsageSample
from runs.models import Job

_EVER = datetime(1970, 1, 1, tzinfo=UTC)


def count_cpu_times(jobs: QuerySet[Job]) -> dict[UUID, float]:
    """In seconds. A sum is stored with its place, so scrapes that overlap count no sample twice."""
    kept = CpuTime.objects.filter(job_id=OuterRef("id"))
    new = UsageSample.objects.filter(allocation_id=OuterRef("id"), taken_at__gt=OuterRef("since"))
    together = new.values("allocation_id")
    rows = (
        jobs.alias(since=Coalesce(Subquery(kept.values("counted_until")), Value(_EVER)))
        .annotate(
            earlier=Subquery(kept.values("seconds")),
            percents=Subquery(together.annotate(all=Sum("cpu_percent")).values("all")),
            until=Subquery(together.annotate(last=Max("taken_at")).values("last")),
        )
        .values_list("id", "earlier", "percents", "until")
    )
    totals, grown = {}, []
    for job_id, earlier, percents, until in rows.order_by("id"):  # One order, so that two cannot deadlock.
        if until is not None:
            totals[job_id] = (earlier or 0) + percents / 100 * settings.METRICS_INTERVAL.total_seconds()
            grown.append(CpuTime(job_id=job_id, seconds=totals[job_id], counted_until=until))
        elif earlier is not None:
            totals[job_id] = earlier
    CpuTime.objects.bulk_create(
        grown, update_conflicts=True, unique_fields=["job_id"], update_fields=["seconds", "counted_until"]
    )
    CpuTime.objects.exclude(job_id__in=jobs.values("id")).delete()
    return totals
