"""Refuses a run that the allowances of its user and project would never let start."""

from collections.abc import Sequence
from uuid import UUID

from django.db.models import Q, QuerySet

from dstackd.core.errors import Refused
from dstackd.core.models import Allowance, Project, User
from dstackd.core.prepared import prepared
from runs.decisions.ceilings import why_above
from runs.decisions.standing import Limits
from runs.job_specs import build_demand
from runs.services.groups import parts_of
from runs.specs.extras import read_extras
from runs.specs.run import RunSpec


def check_ceilings(spec: RunSpec, project: Project, actor: User) -> None:
    """An active run of that name stays its owner's, so theirs is the allowance that counts for it."""
    if not _any_allowance(project.id):
        return
    active = project.runs.existing().unfinished().filter(name=spec.run_name or "")
    allowances = _load(project, active.values_list("user_id", flat=True).first() or actor.id)
    _check_priority(spec.configuration.priority or 0, allowances)
    is_preemptible = read_extras(spec.merged_profile.tags).is_preemptible
    ceilings = [_as_ceiling(allowance, is_preemptible=is_preemptible) for allowance in allowances]
    for part in parts_of(spec):
        if why := why_above(build_demand(part), ceilings):
            raise Refused(f"The run could never start: {why}. Ask for less, or have the quota raised.")


def check_priority(priority: int, project: Project, owner_id: UUID) -> None:
    _check_priority(priority, _load(project, owner_id))


@prepared
def _any_allowance(project_id: UUID) -> QuerySet[Allowance, object]:
    return Allowance.objects.filter(project=project_id).values_list("pk")[:1]


def _load(project: Project, user_id: UUID) -> list[Allowance]:
    rows = project.allowances.filter(Q(user=None) | Q(user=user_id)).select_related("user")
    return sorted(rows, key=lambda allowance: allowance.user_id is None)


def _check_priority(priority: int, allowances: Sequence[Allowance]) -> None:
    limits = {allowance: limit for allowance in allowances if (limit := allowance.max_priority) is not None}
    if limits and priority > limits[lowest := min(limits, key=limits.__getitem__)]:
        raise Refused(
            f"`priority` is {priority}, and `max_priority` of {lowest} is {limits[lowest]}. Lower it."
        )


def _as_ceiling(allowance: Allowance, *, is_preemptible: bool) -> Limits:
    borrows = is_preemptible and allowance.user_id is None and allowance.may_borrow
    max_gpus = {} if borrows else allowance.max_gpus
    return Limits(
        str(allowance),
        max_gpus=max_gpus,
        max_instances=allowance.max_instances,
        max_active_runs=allowance.max_active_runs,
    )
