"""Which version of a service is wanted, and which one it can fall back on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from dstackd.core.changes import Changes
from dstackd.core.text import storable
from runs.models import Deployment, Job, Run, Service
from runs.services.groups import Group, groups_of


@dataclass
class Rollout:
    changes: Changes
    run: Run
    service: Service

    @property
    def is_halted(self) -> bool:
        return self.service.halted_num == self.run.deployment_num

    @property
    def is_unfinished(self) -> bool:
        return self.service.stable_num != self.run.deployment_num

    @property
    def wanted(self) -> Deployment:
        return self._stable if self.is_halted else self._deployments[self.run.deployment_num]

    @cached_property
    def groups(self) -> dict[str, Group]:
        return groups_of(self.wanted.run_spec, self.wanted.revisions)

    def is_current(self, job: Job) -> bool:
        return bool(self.wanted.revisions.get(job.group) == job.revision)

    def is_on_trial(self, job: Job) -> bool:
        """It runs something new, where there is a version that has worked."""
        return self._stable.is_completed and self.is_current(job) and self._is_new(job.group)

    def halt(self, why: str) -> None:
        self.service.halted_num, self.service.halt_reason = self.run.deployment_num, storable(why)
        vars(self).pop("groups", None)

    def complete(self, serving: Sequence[Job]) -> None:
        """Call once no older replica is left. A version that has never served, as at zero, is not done."""
        wanted = self.wanted
        new = {name for name in wanted.revisions if self._is_new(name) or not self._stable.is_completed}
        if wanted.is_completed or (new and new.isdisjoint(job.group for job in serving)):
            return
        Deployment.objects.filter(id=wanted.id).update(is_completed=True)
        self.service.stable_num = wanted.num
        if wanted.num:
            self.changes.record(f"Deployment {wanted.num} is rolled out", self.run)

    def _is_new(self, group: str) -> bool:
        return bool(self.wanted.revisions[group] != self._stable.revisions.get(group))

    @property
    def _stable(self) -> Deployment:
        return self._deployments[self.service.stable_num]

    @cached_property
    def _deployments(self) -> dict[int, Deployment]:
        nums = [self.service.stable_num, self.run.deployment_num]
        return {deployment.num: deployment for deployment in self.run.deployments.filter(num__in=nums)}
