"""Starting and dismissing a service's replicas."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import count

from pydantic import TypeAdapter

from dstackd.core.changes import Changes
from runs.decisions.retry import WITHOUT_END
from runs.decisions.scaling import Count
from runs.jobs import submit_job, terminate_job
from runs.models import Job, Run, Service
from runs.services.groups import Group
from runs.statuses import JOB_PROGRESS, JobReason

_COUNTS = TypeAdapter(dict[str, Count])


@dataclass
class Replicas:
    """A run's latest submissions, one for each replica number that it has ever used."""

    changes: Changes
    run: Run
    jobs: list[Job]
    now: datetime

    def start_afresh(self, service: Service, groups: Mapping[str, Group], deployment_num: int) -> None:
        """With each group's minimum: when the service is created, and at each trigger of its schedule."""
        for job in self.jobs:
            self.dismiss(job)
        counts = {name: Count(group.listed.replicas.min or 0, self.now) for name, group in groups.items()}
        store_counts(service, counts)
        for name, group in groups.items():
            self.start(group, counts[name].wanted, deployment_num, is_extra=False)

    def start(self, group: Group, how_many: int, deployment_num: int, *, is_extra: bool) -> None:
        """Under the lowest free numbers."""
        taken = {job.replica_num for job in self.jobs if not (job.is_dismissed and job.is_finished)}
        free = (num for num in count() if num not in taken)
        for _ in range(how_many):
            self._submit(group, next(free), self.now, deployment_num=deployment_num, is_extra=is_extra)

    def retry(self, ended: Job, group: Group, deployment_num: int) -> None:
        is_extra = (ended.is_extra and not ended.started_at) or bool(self.moving(ended.group))
        fields = {"is_extra": is_extra, "retry_count": ended.retry_count}
        self._submit(
            group,
            ended.replica_num,
            ended.next_window_from(self.now),
            deployment_num=deployment_num,
            **fields,
        )

    def moving(self, group: str) -> list[Job]:
        """Those that wait on a draining host for their replacements."""
        return [job for job in self.jobs if job.group == group and is_moving(job)]

    def dismiss(self, job: Job, reason: JobReason = JobReason.SCALED_DOWN, message: str = "") -> None:
        if job.status in JOB_PROGRESS:
            terminate_job(self.changes, job, reason, message)
        if not job.is_dismissed:
            self.changes.update(job, is_dismissed=True, retry_at=None)

    def _submit(self, group: Group, num: int, window_from: datetime, **fields: object) -> None:
        before = next((job for job in self.jobs if job.replica_num == num), None)
        fields |= {"group": group.listed.name, "revision": group.revision}
        if fields["is_extra"]:
            fields["wait_until"] = self.now + WITHOUT_END
        job = submit_job(
            self.changes,
            self.run,
            group.job_spec(num),
            group.demand,
            before,
            window_from,
            now=self.now,
            **fields,
        )
        self.jobs[:] = [*(each for each in self.jobs if each is not before), job]


def is_moving(job: Job) -> bool:
    return job.status in JOB_PROGRESS and job.allocation is not None and bool(job.allocation.drain)


def load_counts(service: Service) -> dict[str, Count]:
    return _COUNTS.validate_python(service.counts)


def store_counts(service: Service, counts: Mapping[str, Count]) -> None:
    service.counts = _COUNTS.dump_python(dict(counts), mode="json")
