"""Keeps the decaying GPU-hours that fair share orders the queue by."""

from collections.abc import Iterable
from datetime import datetime

from dstackd.core.models import Consumption
from dstackd.core.specs.sharing import decayed
from dstackd.usage.metering import Asset, decide_consumption


def add_consumption(assets: Iterable[Asset], *, until: datetime) -> None:
    """Call it in the transaction that moves the mark to `until`. Those who held no GPU are not written."""
    added = decide_consumption(assets, until=until)
    stored = Consumption.objects.filter(project__in={project_id for project_id, _ in added})
    before = {
        (it.project_id, it.user_id): decayed(it.gpu_hours, age=until - it.counted_until) for it in stored
    }
    rows = [
        Consumption(
            project_id=project_id,
            user_id=user_id,
            gpu_hours=before.get((project_id, user_id), 0) + gpu_hours,
            counted_until=until,
        )
        for (project_id, user_id), gpu_hours in added.items()
    ]
    Consumption.objects.bulk_create(
        rows,
        update_conflicts=True,
        unique_fields=["project", "user"],
        update_fields=["gpu_hours", "counted_until"],
    )
