"""The policies that a workload can be replayed under."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import inf

from dstackd.core.errors import Refused
from dstackd.core.specs.sharing import ANY_GPU, Discipline
from dstackd.simulation.workload import Workload
from runs.decisions.standing import Limits, Owner


@dataclass(frozen=True)
class Policy:
    name: str
    discipline: Discipline
    shares_fairly: bool
    has_queue: bool = True  # Else each job tries by itself, whenever its pause on the retry ladder ends.

    def limits_for(self, workload: Workload) -> dict[Owner, Limits]:
        limits = {owner: _limits_of(workload, owner) for owner in workload.names}
        # Nobody has used any of an endless share, so the pass falls back on age.
        return {
            owner: replace(
                own,
                discipline=self.discipline,
                shares_fairly=self.shares_fairly,
                weight=own.weight if self.shares_fairly else inf,
            )
            for owner, own in limits.items()
        }


POLICIES = {
    policy.name: policy
    for policy in (
        Policy("backfill", Discipline.BACKFILL, shares_fairly=True),
        Policy("strict", Discipline.STRICT, shares_fairly=False),
        Policy("greedy", Discipline.GREEDY, shares_fairly=True),
        Policy("ladder", Discipline.GREEDY, shares_fairly=False, has_queue=False),
    )
}


def with_allowances(
    workload: Workload, weights: Mapping[str, float], quotas: Mapping[str, int], *, may_borrow: bool = False
) -> Workload:
    """Both are by name. A quota is of GPUs of any type."""
    if unknown := sorted({*weights, *quotas} - set(workload.names.values())):
        known = ", ".join(sorted(workload.names.values()))
        raise Refused(f"The workload has no project or user '{unknown[0]}'. It has: {known}.")
    limits = {}
    for owner, name in workload.names.items():
        own = _limits_of(workload, owner)
        limits[owner] = replace(
            own,
            weight=weights.get(name, own.weight),
            max_gpus={**own.max_gpus, ANY_GPU: quotas[name]} if name in quotas else own.max_gpus,
            may_borrow=may_borrow or own.may_borrow,
        )
    return replace(workload, limits=limits)


def _limits_of(workload: Workload, owner: Owner) -> Limits:
    return workload.limits.get(owner) or Limits(workload.names[owner])
