from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import admin
from django.db import transaction
from django.db.models import Prefetch, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils import timezone
from django.utils.html import format_html

from dstackd.core.admin.base import ProjectFilter
from dstackd.core.admin.cells import dollars, duration
from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.sections import Facts, Section, link, page_url, spec_section
from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from dstackd.core.text import as_sentences
from fleets.models import Fleet, ImportedFleet
from runs.actions import stop_runs
from runs.admin.deployments import ask_and_roll_back
from runs.admin.explanations import (
    EXPLAINING_COLUMNS,
    StatusLine,
    as_listed,
    describe_progress,
    explain_run,
    most_telling,
)
from runs.admin.jobs import JobAdmin
from runs.admin.lists import LongListAdmin
from runs.admin.logs import LogViewer
from runs.admin.plots import plots_of
from runs.admin.stopping import StoppingAdmin
from runs.admin.timeline import timeline_of
from runs.models import Deployment, Job, Run
from runs.priorities import change_priority
from runs.queue import show_places
from runs.reruns import run_again
from runs.specs.base import MAX_PRIORITY

MAX_JOB_CHOICES = 200

_COST_COLUMNS = ("price", "earlier_cost", "cost_correction", "placed_at", "finished_at")
_PLACE_COLUMNS = ("project_id", "job_num", "awaited_id", "expected_at", "is_reserving")  # For `show_places`.


class PriorityForm(forms.Form):
    priority = forms.IntegerField(
        min_value=0,
        max_value=MAX_PRIORITY,
        help_text=f"From 0 to {MAX_PRIORITY}. The highest goes first, and stops only preemptible runs.",
    )


class RunAgainForm(forms.Form):
    name = forms.CharField(
        required=False,
        help_text="Leave it empty to have one chosen. The new run has the same spec and code, and is yours.",
    )


@admin.register(Run)
class RunAdmin(LongListAdmin[Run], StoppingAdmin[Run]):
    user_field = "user_id"
    list_display = ("name", "project", "user", "status_badge", "why", "age", "cost", "submitted_at")
    list_select_related = ("project", "user")
    list_filter = ("status", ("project", ProjectFilter), "submitted_at", "reason")
    search_help_text = "Name, project or user"
    actions = ("change_priority", "roll_back", "run_again", "stop", "abort")
    fields = ("project", "user", "on_fleet", "priority", "cost", "age", "submitted_at", "finished_at")
    big_columns = ("spec", "given_spec")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Run]:
        jobs = Job.objects.current().only("run_id", *EXPLAINING_COLUMNS, *_COST_COLUMNS, *_PLACE_COLUMNS)
        return super().get_queryset(request).prefetch_related(Prefetch("jobs", jobs, to_attr="current_jobs"))

    def has_ended(self, row: Run) -> bool:
        return row.finished_at is not None

    def buttons(self, row: Run) -> Collection[str]:
        if row.finished_at is not None:
            return ("run_again",)
        has_past = row.is_service and row.deployment_num > 0
        return ("change_priority", *["roll_back"] * has_past, "stop", "abort")

    def facts(self, request: HttpRequest, row: Any) -> list[Section]:
        show_places(row.current_jobs)
        note = row.service.note if row.is_service and row.finished_at is None else ""
        deletion = "It has been deleted, or replaced by a run of the same name" if row.deleted_at else ""
        why = note or explain_run(row, row.current_jobs) or describe_progress(row.current_jobs)
        status = StatusLine(row.status, as_sentences(why, deletion))
        return [status, *super().facts(request, row), *([_service_facts(row)] if row.is_service else [])]

    def sections(self, request: HttpRequest, row: Any) -> list[Section]:
        jobs = row.jobs.select_related("allocation__instance").defer(*JobAdmin.big_columns)
        latest = list(jobs.order_by("-submitted_at", "replica_num", "job_num")[:MAX_JOB_CHOICES])
        job = _chosen_job(request, row)
        choices = sorted(
            {*latest, *filter(None, [job])}, key=lambda it: (it.replica_num, it.job_num, it.submission_num)
        )
        return [
            timeline_of(row, latest, timezone.now()),
            LogViewer(job, choices),
            plots_of(job),
            *([self.table_of(Deployment, request, row)] if row.is_service else []),
            *super().sections(request, row),
            spec_section(row.spec),
        ]

    @admin.display(description="fleet")
    def on_fleet(self, run: Run) -> str:
        if (fleet := run.fleet) is None:
            return "-"
        if fleet.project_id == run.project_id:
            return link(Fleet, fleet.id, fleet)
        return link(ImportedFleet, fleet.id, f"{fleet.project}/{fleet}")

    def why(self, run: Any) -> str:
        return as_listed(explain_run(run, run.current_jobs))

    @admin.display(description="duration")
    def age(self, run: Run) -> str:
        return duration((run.finished_at or timezone.now()) - run.submitted_at)

    def cost(self, run: Any) -> str:
        now = timezone.now()
        return dollars(sum(job.total_cost(now) for job in run.current_jobs))

    @admin.action(description="Roll back")
    def roll_back(self, request: HttpRequest, selected: QuerySet[Run]) -> HttpResponse:
        return ask_and_roll_back(self, request, selected, [(run, None) for run in selected[:2]])

    @admin.action(description="Change priority")
    def change_priority(self, request: HttpRequest, selected: QuerySet[Run]) -> HttpResponse | None:
        run = self.only_one(selected)

        def change(form: PriorityForm) -> str:
            wanted = form.cleaned_data["priority"]
            given = change_priority(run.project, wanted, run_id=run.id, actor=actor_of(request)).priority
            return f"The priority is now {given}." + ("" if given == wanted else " A policy chose that.")

        return self.ask_for(
            request, selected, partial(PriorityForm, initial={"priority": run.priority}), change
        )

    @admin.action(description="Run again")
    def run_again(self, request: HttpRequest, selected: QuerySet[Run]) -> HttpResponse:
        old = new = self.only_one(selected)
        if old.finished_at is None:
            raise Refused("Select a run that has finished.")

        def submit(form: RunAgainForm) -> str:
            nonlocal new
            name = form.cleaned_data["name"]
            new = run_again(old.project, run_id=old.id, new_name=name, actor=actor_of(request))
            return f"Submitted '{old}' again, as '{new}'."

        question = self.ask_for(request, selected, RunAgainForm, submit)
        return question or HttpResponseRedirect(page_url(Run, new.id))

    def stop_active(self, selected: QuerySet[Run], *, abort: bool, actor: User) -> int:
        names: defaultdict[UUID, list[str]] = defaultdict(list)
        with transaction.atomic():
            # The action takes names. Locked, these runs cannot finish and leave their names to others.
            active = Run.objects.unfinished().filter(id__in=selected.values("id")).locked()
            for project_id, name in active.values_list("project_id", "name"):
                names[project_id].append(name)
            for project in Project.objects.filter(id__in=names):
                stop_runs(project, names[project.id], abort=abort, actor=actor)
        return sum(map(len, names.values()))


def _chosen_job(request: HttpRequest, run: Any) -> Job | None:
    """Whose log and plots to show: the one that the visitor picked, or else the one that says most."""
    jobs = Job.objects.filter(run_id=run.id).defer("spec", "demand")
    with suppress(ValueError, Job.DoesNotExist):
        return jobs.get(id=UUID(request.GET.get("job", "")))
    with_output = [job for job in run.current_jobs if job.placed_at]
    telling = most_telling(with_output or run.current_jobs)
    return jobs.get(id=telling.id) if telling else None


def _service_facts(run: Run) -> Section:
    service = run.service
    return Facts(
        {
            "address": format_html("<code>{}</code>", service.url),
            "model": service.model_name or "-",
            "deployment": run.deployment_num,
            "replicas serving": run.jobs.filter(superseded=False, registered_at__isnull=False).count(),
        },
        "Service",
    )
