import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any
from uuid import UUID

from django.contrib import admin, messages
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.template.defaultfilters import pluralize
from django.utils import timezone

from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin, actor_of
from dstackd.core.admin.sections import Section, Text, link, spec_section
from dstackd.core.errors import Refused
from dstackd.core.models import Project
from fleets.models import Instance
from fleets.output import read_output
from runs.actions import roll_back, stop_runs
from runs.models import Deployment, Job, Run
from runs.statuses import JobStatus

TAIL_BYTES = 32 * 1024

# Colours and cursor moves, then the control characters other than tab and the two that end a line.
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b\x0c\x0e-\x1f]")


@admin.register(Run)
class RunAdmin(ReadOnlyAdmin[Run]):
    list_display = ("name", "project", "user", "status", "reason", "submitted_at", "finished_at")
    list_select_related = ("project", "user")
    list_filter = ("status", ("project", ProjectFilter), "submitted_at", "reason")
    search_fields = ("name", "project__name", "user__name")
    ordering = ("-submitted_at", "-id")
    actions = ("stop", "abort", "roll_back")
    fields = (
        "project",
        "user",
        "status",
        "reason",
        "fleet",
        "priority",
        "cost",
        "submitted_at",
        "resume_at",
        "finished_at",
        "deleted_at",
        "id",
    )
    big_columns = ("spec",)

    def buttons(self, row: Run) -> Collection[str]:
        if row.finished_at is not None:
            return ()
        return self.actions if row.is_service and row.deployment_num else ("stop", "abort")

    def sections(self, request: HttpRequest, row: Run) -> list[Section]:
        tables = [
            self.table_of(model, request, row) for model in ([Job, Deployment] if row.is_service else [Job])
        ]
        return [*tables, spec_section(row.spec), *super().sections(request, row)]

    def cost(self, run: Run) -> str:
        now, jobs = timezone.now(), Job.objects.current().filter(run=run).defer("spec", "demand", "placement")
        return f"${sum(job.total_cost(now) for job in jobs):,.2f}"

    @admin.action(description="Stop")
    def stop(self, request: HttpRequest, selected: QuerySet[Run]) -> None:
        self._end(request, selected, abort=False)

    @admin.action(description="Abort")
    def abort(self, request: HttpRequest, selected: QuerySet[Run]) -> None:
        self._end(request, selected, abort=True)

    @admin.action(description="Roll back")
    def roll_back(self, request: HttpRequest, selected: QuerySet[Run]) -> HttpResponse | None:
        return _roll_back(self, request, selected, [(run, None) for run in selected])

    def _end(self, request: HttpRequest, selected: QuerySet[Run], *, abort: bool) -> None:
        names: defaultdict[UUID, list[str]] = defaultdict(list)
        with transaction.atomic():
            # The action takes names. Locked, these runs cannot finish and leave their names to others.
            active = Run.objects.unfinished().filter(id__in=selected.values("id")).locked()
            for project_id, name in active.values_list("project_id", "name"):
                names[project_id].append(name)
            for project in Project.objects.filter(id__in=names):
                stop_runs(project, names[project.id], abort=abort, actor=actor_of(request))
        if count := sum(map(len, names.values())):
            self.message_user(
                request, f"{'Aborting' if abort else 'Stopping'} {count} run{pluralize(count)}."
            )
        else:
            self.message_user(request, "Those runs have finished already.", messages.WARNING)


@admin.register(Job)
class JobAdmin(ReadOnlyAdmin[Job]):
    list_display = ("name", "project", "status", "reason", "instance", "submitted_at")
    list_select_related = ("project", "allocation__instance")
    list_filter = ("status", ("project", ProjectFilter), "submitted_at", "reason")
    search_fields = ("name", "project__name", "run__user__name", "message")
    ordering = ("-submitted_at", "-id")
    fields = (
        "project",
        "run",
        "submission_num",
        "status",
        "reason",
        "explanation",
        "exit_status",
        "instance",
        "submitted_at",
        "started_at",
        "finished_at",
        "id",
    )
    id_fields = ("id", "run_id")
    table_columns = ("name", "submission_num", "status", "reason", "explanation", "exit_status", "instance")
    big_columns = (
        "spec",
        "demand",
        "placement",
        "allocation__encrypted_workload",
        "allocation__instance__offer_data",
    )

    def sections(self, request: HttpRequest, row: Job) -> list[Section]:
        output = _tail(row.allocation_id) if row.allocation_id else ""
        return [Text("Latest output", output), *super().sections(request, row)]

    @admin.display(description="message")
    def explanation(self, job: Job) -> str:
        return (job.waits_for if job.status == JobStatus.SUBMITTED else job.message) or "-"

    def instance(self, job: Job) -> str:
        if job.allocation is None:
            return "-"
        return link(Instance, job.allocation.instance_id, job.allocation.instance)


@admin.register(Deployment)
class DeploymentAdmin(ReadOnlyAdmin[Deployment]):
    list_display = ("num", "run", "changes", "is_completed", "user", "created_at")
    list_select_related = ("run", "user")
    search_fields = ("run__name",)
    ordering = ("-created_at", "-id")
    actions = ("roll_back",)
    fields = list_display
    id_fields = ("run_id",)
    table_columns = ("num", "changes", "is_completed", "user", "created_at")
    big_columns = ("spec", "run__spec")

    def sections(self, request: HttpRequest, row: Deployment) -> list[Section]:
        return [spec_section(row.spec)]

    @admin.action(description="Roll back to this")
    def roll_back(self, request: HttpRequest, selected: QuerySet[Deployment]) -> HttpResponse | None:
        return _roll_back(self, request, selected, [(each.run, each.num) for each in selected])


def _roll_back(
    page: ReadOnlyAdmin[Any],
    request: HttpRequest,
    selected: QuerySet[Any],
    targets: Sequence[tuple[Run, int | None]],
) -> HttpResponse | None:
    if len(targets) != 1 or targets[0][0].finished_at is not None:  # Its name may be another run's by now.
        raise Refused("Select one, of a service that is active.")
    if question := page.ask_first(request, selected, "Its replicas are replaced one by one."):
        return question
    ((run, num),) = targets
    run = roll_back(run.project, run.name, num, actor=actor_of(request))
    page.message_user(request, f"Rolling '{run}' back, as deployment {run.deployment_num}.")
    return None


def _tail(allocation_id: UUID) -> str:
    pieces = read_output(allocation_id, descending=True).pieces[::-1]
    output = b"".join(piece.data for piece in pieces)
    is_cut = len(output) > TAIL_BYTES or (pieces and pieces[0].offset > 0)
    text = _TERMINAL_CODES.sub("", output[-TAIL_BYTES:].decode(errors="replace"))
    # A progress bar redraws its line after a carriage return, so only the last drawing counts.
    lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
    return "\n".join(["… (`dstack logs` has the earlier output)", *lines] if is_cut else lines)
