"""What workloads use of their CPUs, memory and GPUs, sampled by the agents."""

from collections.abc import Collection, Sequence
from datetime import datetime
from uuid import UUID

from django.conf import settings
from django.db.models import QuerySet

from dstackd.core.prepared import prepared
from fleets.link.reports import Sample
from fleets.models import Allocation, UsageSample

_PRUNE_BATCH = 10_000


def store_samples(samples: Sequence[tuple[UUID, Sample]], *, now: datetime) -> None:
    """Store (instance id, sample) pairs. A host speaks only for its own workloads."""
    if not samples:
        return
    own = set(_unended([sample.id for _, sample in samples]))
    UsageSample.objects.bulk_create(
        UsageSample(
            allocation_id=sample.id,
            taken_at=now,
            cpu_percent=sample.cpu_percent,
            memory_bytes=sample.memory_bytes,
            working_set_bytes=sample.working_set_bytes,
            gpu_busy_percent=[gpu.busy_percent for gpu in sample.gpus],
            gpu_memory_bytes=[gpu.memory_bytes for gpu in sample.gpus],
        )
        for instance_id, sample in samples
        if (instance_id, sample.id) in own
    )


@prepared
def _unended(ids: Collection[UUID]) -> QuerySet[Allocation, tuple[UUID, UUID]]:
    return Allocation.objects.filter(id__in=ids, ending="").values_list("instance_id", "id")


def read_samples(
    allocation_id: UUID, *, since: datetime | None, before: datetime | None = None
) -> QuerySet[UsageSample]:
    """The latest first."""
    samples = UsageSample.objects.filter(allocation_id=allocation_id).order_by("-taken_at")
    if since is not None:
        samples = samples.filter(taken_at__gte=since)
    return samples if before is None else samples.filter(taken_at__lt=before)


def prune_samples(*, now: datetime) -> None:
    """A running workload keeps its latest window. What it has when it ends is kept for longer."""
    held = Allocation.objects.filter(released_at=None)
    for old in (
        UsageSample.objects.filter(allocation__in=held, taken_at__lt=now - settings.METRICS_WINDOW),
        UsageSample.objects.filter(
            taken_at__lt=now - max(settings.METRICS_KEPT_FOR, settings.METRICS_WINDOW)
        ),
    ):
        while UsageSample.objects.filter(id__in=old.values("id")[:_PRUNE_BATCH]).delete()[0]:
            pass  # In batches, each a short transaction of its own.
