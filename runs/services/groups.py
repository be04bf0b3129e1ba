"""A service as its groups: each is a run spec of its own, with one kind of replica."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from runs.decisions.demand import Demand
from runs.job_specs import JobSpec, build_demand, build_job_specs
from runs.specs.replica_groups import ReplicaGroup
from runs.specs.run import RunSpec
from runs.specs.service import ServiceConfiguration

_INHERITED = ("image", "python", "nvcc", "docker", "privileged", "spot_policy", "reservation")


@dataclass(frozen=True)
class Group:
    listed: ReplicaGroup
    spec: RunSpec
    # From when it was deployed, so that an upgrade of the server or a new setting replaces no replica.
    stored_revision: str | None = None

    @cached_property
    def demand(self) -> Demand:
        return build_demand(self.spec)

    @cached_property
    def revision(self) -> str:
        """Replicas are replaced exactly when this changes."""
        if self.stored_revision is not None:
            return self.stored_revision
        parts = [part.model_dump(mode="json") for part in (self.job_spec(0), self.demand)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]

    def job_spec(self, replica_num: int) -> JobSpec:
        (job,) = build_job_specs(self.spec, replica_num)
        return job.model_copy(update={"replica_group": self.listed.name})


def groups_of(spec: RunSpec, revisions: Mapping[str, str] = {}) -> dict[str, Group]:
    service = spec.configuration
    assert isinstance(service, ServiceConfiguration)
    return {
        group.name: Group(group, _narrow(spec, service, group), revisions.get(group.name))
        for group in service.replica_groups
    }


def parts_of(spec: RunSpec) -> list[RunSpec]:
    """A spec for each kind of replica that the run has."""
    if not isinstance(spec.configuration, ServiceConfiguration):
        return [spec]
    return [group.spec for group in groups_of(spec).values()]


def _narrow(spec: RunSpec, service: ServiceConfiguration, group: ReplicaGroup) -> RunSpec:
    own = {name: value for name in _INHERITED if (value := getattr(group, name)) is not None}
    fields = {"groups": None, "replicas": None, "scaling": None, "commands": group.commands}
    configuration = service.model_copy(update=fields | own | {"resources": group.resources})
    return spec.model_copy(update={"configuration": configuration})
