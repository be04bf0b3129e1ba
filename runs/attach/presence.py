"""Which jobs somebody is attached to, for `inactivity_duration`."""

from collections.abc import Collection
from datetime import datetime, timedelta
from uuid import UUID

from django.db import transaction

from runs.models import Job
from runs.statuses import JobStatus

RENEWAL_SECONDS = 2
LEASE = timedelta(seconds=5)


@transaction.atomic
def note_attached(job_ids: Collection[UUID], *, now: datetime) -> None:
    # Waiting for a loop's rows could deadlock. The lease outlasts a renewal that is missed.
    free = Job.objects.filter(id__in=job_ids, status=JobStatus.RUNNING).select_for_update(
        no_key=True, skip_locked=True
    )
    Job.objects.filter(id__in=free.values("id")).update(attached_until=now + LEASE)
