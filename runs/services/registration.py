"""Which replicas get requests, and when one that is leaving has none left."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from uuid import UUID

from django.conf import settings

from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from fleets.gateways.sites import Registration, ReplicaState, load_registrations, set_replicas
from runs.decisions.probes import is_ready
from runs.jobs import terminate_job
from runs.models import Job, ReplicaUse, Service
from runs.statuses import JobReason, JobStatus

# For a replica that has no requests to finish. Its port must not go to another job while a route leads there.
LETTING_GO = timedelta(seconds=10)


@dataclass
class Registry:
    changes: Changes
    service: Service
    now: datetime

    def is_serving(self, job: Job) -> bool:
        if job.registered_at is None or job.status != JobStatus.RUNNING:
            return False
        return not self.service.is_on_gateway or self._state_on_gateway(job) is ReplicaState.SERVING

    def admit(self, jobs: Sequence[Job]) -> None:
        """Have running replicas probed, and register those that have passed."""
        for job in (job for job in jobs if job.status == JobStatus.RUNNING):
            if self._state_on_gateway(job) is ReplicaState.FAILED:
                terminate_job(self.changes, job, JobReason.GATEWAY_ERROR, self._on_gateway[job.id].message)
            elif job.registered_at is not None:
                continue
            elif is_ready(job.job_spec.probes, job.probe_results):
                self.changes.update(job, registered_at=self.now)
                self.changes.record("Replica is registered", job)
                self.changes.wake_proxies(job.run_id)
            elif job.probe_due_at is None and not job.probe_results:
                self.changes.update(job, probe_due_at=self.now)
                self.changes.wake_probers(job.id)

    def drain(self, jobs: Sequence[Job], *, is_abort: bool) -> set[UUID]:
        """Take out the replicas that are terminating. Return those that may still have requests."""
        leaving = [job for job in jobs if job.status == JobStatus.TERMINATING]
        draining = [job for job in leaving if job.draining_since]
        in_use = self._in_use(draining)
        for job in draining:
            assert job.draining_since is not None
            is_gone = is_abort or (job.allocation is not None and job.allocation.ending)
            is_late = self.now >= job.draining_since + (LETTING_GO if is_gone else settings.DRAIN_TIME_LIMIT)
            if job.id not in in_use or is_late:
                self.changes.update(job, draining_since=None)
            if job.id in in_use and is_late and not is_gone:
                self.changes.record(
                    "Replica is stopped with requests in flight, as its time to drain is over", job
                )
        for job in leaving:
            if job.probe_due_at is not None:
                self.changes.update(job, probe_due_at=None)
            if job.registered_at is not None:  # Its uses may be read only once this is committed.
                self.changes.update(job, registered_at=None, draining_since=self.now)
                self.changes.record("Replica gets no more requests", job)
                self.changes.wake_proxies(job.run_id)
                self.changes.nudge(Task.PROCESS_RUN, job.run_id)
        if self.service.is_on_gateway:
            set_replicas(self.changes, self.service.run_id, [job.id for job in jobs if job.registered_at])
        return {job.id for job in leaving if job.draining_since}

    def _in_use(self, jobs: Sequence[Job]) -> set[UUID]:
        if self.service.is_on_gateway:
            return {job.id for job in jobs if self._state_on_gateway(job) not in (None, ReplicaState.FAILED)}
        return (
            set(ReplicaUse.objects.alive().filter(job__in=jobs).values_list("job_id", flat=True))
            if jobs
            else set()
        )

    def _state_on_gateway(self, job: Job) -> ReplicaState | None:
        registration = self._on_gateway.get(job.id)
        return registration.state if registration else None

    @cached_property
    def _on_gateway(self) -> Mapping[UUID, Registration]:
        return load_registrations(self.service.run_id) if self.service.is_on_gateway else {}
