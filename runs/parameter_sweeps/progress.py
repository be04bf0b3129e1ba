"""How far a parameter sweep has come."""

from django.db.models import Count

from dstackd.core.errors import NotFound
from dstackd.core.models import Project
from runs.models import ParameterSweep
from runs.statuses import RunStatus


def get_parameter_sweep(project: Project, name: str) -> ParameterSweep:
    for sweep in project.parameter_sweeps.filter(name=name).select_related("user"):
        return sweep
    raise NotFound(f"Parameter sweep '{name}' does not exist in project '{project}'.")


def count_runs(sweep: ParameterSweep) -> dict[str, int]:
    """By status, those that have been deleted since included."""
    counts = dict(sweep.runs.values_list("status").annotate(count=Count("*")))
    return {status.value: counts.get(status, 0) for status in RunStatus}
