from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest
from django.utils import timezone

from dstackd.core.admin.base import ProjectFilter
from dstackd.core.admin.cells import dollars, duration
from dstackd.core.admin.sections import Section
from runs.admin.explanations import StatusLine, as_listed, explain_job
from runs.admin.lists import LongListAdmin
from runs.admin.logs import LogViewer
from runs.admin.plots import plots_of
from runs.admin.timeline import instance_link
from runs.models import Job


@admin.register(Job)
class JobAdmin(LongListAdmin[Job]):
    user_field = "run__user_id"
    list_display = (
        "name",
        "attempt",
        "project",
        "status_badge",
        "why",
        "instance",
        "ran_for",
        "submitted_at",
    )
    list_select_related = ("project", "allocation__instance")
    list_filter = ("status", ("project", ProjectFilter), "submitted_at", "reason")
    search_help_text = "Name, project, user or message"
    fields = (
        *("run", "project", "attempt", "instance", "ran_for", "cost", "reason", "exit_status"),
        *("submitted_at", "started_at", "finished_at", "id"),
    )
    id_fields = ("id", "run_id")
    big_columns = (
        "spec",
        "demand",
        "placement",
        "allocation__encrypted_workload",
        "allocation__instance__offer_data",
    )

    def mentioning(self, word: str) -> Q:
        return super().mentioning(word) | Q(message__gt="", message__icontains=word)

    def has_ended(self, row: Job) -> bool:
        return row.is_finished

    def facts(self, request: HttpRequest, row: Job) -> list[Section]:
        return [StatusLine(row.status, explain_job(row)), *super().facts(request, row)]

    def sections(self, request: HttpRequest, row: Job) -> list[Section]:
        return [LogViewer(row), plots_of(row), *super().sections(request, row)]

    def attempt(self, job: Job) -> int:
        return job.submission_num + 1

    def why(self, job: Job) -> str:
        return as_listed(explain_job(job))

    def instance(self, job: Job) -> str:
        return instance_link(job)

    def ran_for(self, job: Job) -> str:
        return duration((job.finished_at or timezone.now()) - job.started_at) if job.started_at else "-"

    def cost(self, job: Job) -> str:
        return dollars(job.total_cost(timezone.now()) - job.earlier_cost)
