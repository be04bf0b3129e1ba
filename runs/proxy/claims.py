"""A web process's side of the protocol in `runs.models.proxies`."""

import math
import time
from collections.abc import Set
from uuid import UUID, uuid4

from django.db import transaction
from django.db.models.functions import Now

from dstackd.core.nudges import Task, send_nudges
from runs.models import Job, Proxy, ReplicaUse
from runs.models.proxies import PROXY_TTL

_BEAT_SECONDS = 1  # At least, between two.
_BURIAL_SECONDS = 60


class Claims:
    def __init__(self) -> None:
        self._proxy_id = uuid4()
        self._uses = ReplicaUse.objects.filter(proxy_id=self._proxy_id)
        self._beaten_at = self._buried_at = -math.inf

    def renew(self, held_ids: Set[UUID]) -> dict[UUID, UUID]:
        """Return the jobs that may get requests, with their runs. Let go of all others but the `held_ids`."""
        if held_ids:
            self._beat()
        registered, claimed = _load_registered(), set(self._uses.values_list("job_id", flat=True))
        wanted = registered.keys() | held_ids
        if wanted - claimed:
            self._beat()
            job_ids = Job.objects.filter(id__in=wanted - claimed).values_list("id", flat=True)
            ReplicaUse.objects.bulk_create(
                ReplicaUse(proxy_id=self._proxy_id, job_id=each) for each in job_ids
            )
        if wanted - claimed or (registered and not held_ids):  # The first read came before the claim.
            self._beat()
            registered = {job_id: run_id for job_id, run_id in _load_registered().items() if job_id in wanted}
        self._release(claimed - wanted)
        return registered

    def leave(self) -> None:
        self._release(set(self._uses.values_list("job_id", flat=True)))
        Proxy.objects.filter(id=self._proxy_id).delete()

    def _release(self, job_ids: Set[UUID]) -> None:
        if job_ids:
            run_ids = set(Job.objects.filter(id__in=job_ids).values_list("run_id", flat=True))
            self._uses.filter(job_id__in=job_ids).delete()
            send_nudges([(Task.PROCESS_RUN, run_id) for run_id in run_ids])

    def _beat(self) -> None:
        now = time.monotonic()
        if now - self._beaten_at >= _BEAT_SECONDS:
            if not Proxy.objects.filter(id=self._proxy_id).update(seen_at=Now()):
                Proxy.objects.create(id=self._proxy_id, seen_at=Now())
            self._beaten_at = now
        if now - self._buried_at >= _BURIAL_SECONDS:
            self._buried_at = now
            _bury_the_dead()


def _load_registered() -> dict[UUID, UUID]:
    jobs = Job.objects.filter(
        run__finished_at=None,
        run__service__is_on_gateway=False,
        superseded=False,
        registered_at__isnull=False,
    )
    return dict(jobs.values_list("id", "run_id"))


@transaction.atomic
def _bury_the_dead() -> None:
    """With the lock, one that wakes up just now either stays, or finds that it must start over."""
    dead = Proxy.objects.filter(seen_at__lt=Now() - PROXY_TTL).select_for_update(skip_locked=True)
    Proxy.objects.filter(id__in=list(dead.values_list("id", flat=True))).delete()
