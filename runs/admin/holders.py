"""Tells a fleet's map which runs hold its blocks."""

from collections.abc import Collection
from uuid import UUID

from django.dispatch import receiver

from dstackd.core.admin.sections import page_url
from fleets.admin.host_map import Holder, naming_holders
from runs.models import Run


@receiver(naming_holders)
def name_runs(owner_ids: Collection[UUID], **_: object) -> dict[UUID, Holder]:
    runs = Run.objects.filter(id__in=owner_ids).values_list("id", "name", "user__name")
    return {run_id: Holder(name, user, page_url(Run, run_id)) for run_id, name, user in runs}
