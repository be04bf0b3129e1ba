from collections.abc import Collection

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest

from dstackd.core.admin.base import MAX_TABLE_ROWS, ProjectFilter
from dstackd.core.admin.cells import badge
from dstackd.core.admin.sections import Facts, Section, Table, link, list_url
from dstackd.core.models import User
from runs.admin.stopping import StoppingAdmin
from runs.models import ParameterSweep, Run
from runs.parameter_sweeps.actions import stop_parameter_sweep
from runs.parameter_sweeps.progress import count_runs
from runs.statuses import RunStatus


@admin.register(ParameterSweep)
class ParameterSweepAdmin(StoppingAdmin[ParameterSweep]):
    list_display = ("name", "project", "user", "status_badge", "size", "max_running", "submitted_at")
    list_select_related = ("project", "user")
    list_filter = ("status", ("project", ProjectFilter))
    search_fields = ("name",)
    ordering = ("-submitted_at", "-id")
    actions = ("stop", "abort")
    fields = (*list_display[1:], "finished_at")

    def has_ended(self, row: ParameterSweep) -> bool:
        return row.finished_at is not None

    def buttons(self, row: ParameterSweep) -> Collection[str]:
        return () if self.has_ended(row) else self.actions

    def sections(self, request: HttpRequest, row: ParameterSweep) -> list[Section]:
        return [
            Facts({status: count for status, count in count_runs(row).items() if count}, "Progress"),
            _table("Under way", row, row.runs.filter(finished_at=None, held_for="")),
            _table("Failed", row, row.runs.filter(status=RunStatus.FAILED)),
        ]

    def stop_active(self, selected: QuerySet[ParameterSweep], *, abort: bool, actor: User) -> int:
        active = list(selected.filter(finished_at=None))
        for sweep in active:
            stop_parameter_sweep(sweep.project, sweep.name, abort=abort, actor=actor)
        return len(active)


def _table(title: str, sweep: ParameterSweep, runs: QuerySet[Run]) -> Table:
    found = list(runs.order_by("member_num").values_list("id", "name", "status")[: MAX_TABLE_ROWS + 1])
    rows: list[list[object]] = [
        [link(Run, run_id, name), badge(status)] for run_id, name, status in found[:MAX_TABLE_ROWS]
    ]
    rest_url = f"{list_url(Run)}?q={sweep}-" if len(found) > MAX_TABLE_ROWS else None
    return Table(title, ["run", "status"], rows, rest_url)
