from collections.abc import Collection

from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from django.template.defaultfilters import pluralize

from dstackd.core.admin.base import MAX_TABLE_ROWS, ProjectFilter, actor_of
from dstackd.core.admin.cells import badge
from dstackd.core.admin.sections import Facts, Section, Table, link, list_url
from fleets.admin.live import LiveAdmin
from runs.models import ParameterSweep, Run
from runs.parameter_sweeps.actions import stop_parameter_sweep
from runs.parameter_sweeps.progress import count_runs
from runs.statuses import RunStatus


@admin.register(ParameterSweep)
class ParameterSweepAdmin(LiveAdmin[ParameterSweep]):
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

    @admin.action(description="Stop")
    def stop(self, request: HttpRequest, selected: QuerySet[ParameterSweep]) -> None:
        self._end(request, selected, abort=False)

    @admin.action(description="Abort")
    def abort(self, request: HttpRequest, selected: QuerySet[ParameterSweep]) -> None:
        self._end(request, selected, abort=True)

    def _end(self, request: HttpRequest, selected: QuerySet[ParameterSweep], *, abort: bool) -> None:
        active = list(selected.filter(finished_at=None))
        for sweep in active:
            stop_parameter_sweep(sweep.project, sweep.name, abort=abort, actor=actor_of(request))
        if count := len(active):
            verb = "Aborting" if abort else "Stopping"
            self.message_user(request, f"{verb} {count} parameter sweep{pluralize(count)}.")
        else:
            self.message_user(request, "Those parameter sweeps have finished already.", messages.WARNING)


def _table(title: str, sweep: ParameterSweep, runs: QuerySet[Run]) -> Table:
    found = list(runs.order_by("member_num").values_list("id", "name", "status")[: MAX_TABLE_ROWS + 1])
    rows: list[list[object]] = [
        [link(Run, run_id, name), badge(status)] for run_id, name, status in found[:MAX_TABLE_ROWS]
    ]
    rest_url = f"{list_url(Run)}?q={sweep}-" if len(found) > MAX_TABLE_ROWS else None
    return Table(title, ["run", "status"], rows, rest_url)
