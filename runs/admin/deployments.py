from collections.abc import Collection
from typing import Any

from django.contrib import admin
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from dstackd.core.admin.base import ReadOnlyAdmin
from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.sections import Section, page_url, spec_section
from dstackd.core.errors import Refused
from runs.actions import roll_back
from runs.models import Deployment, Run


@admin.register(Deployment)
class DeploymentAdmin(ReadOnlyAdmin[Deployment]):
    project_field = "run__project_id"
    list_display = ("num", "run", "changes", "is_completed", "user", "created_at")
    list_select_related = ("run", "user")
    search_fields = ("run__name",)
    ordering = ("-created_at", "-id")
    actions = ("roll_back",)
    fields = list_display
    id_fields = ("run_id",)
    table_columns = ("version", "changes", "is_completed", "user", "created_at")
    big_columns = ("spec", "given_spec", "run__spec", "run__given_spec")

    def buttons(self, row: Deployment) -> Collection[str]:
        return () if row.run.finished_at or row.num == row.run.deployment_num else self.actions

    def sections(self, request: HttpRequest, row: Deployment) -> list[Section]:
        return [spec_section(row.spec)]

    def version(self, deployment: Deployment) -> str:
        is_current = deployment.num == deployment.run.deployment_num
        return f"Deployment {deployment.num}" + (" (current)" if is_current else "")

    @admin.action(description="Roll back to this")
    def roll_back(self, request: HttpRequest, selected: QuerySet[Deployment]) -> HttpResponse:
        return ask_and_roll_back(self, request, selected, [(each.run, each.num) for each in selected[:2]])


def ask_and_roll_back(
    page: ReadOnlyAdmin[Any],
    request: HttpRequest,
    selected: QuerySet[Any],
    targets: list[tuple[Run, int | None]],
) -> HttpResponse:
    if len(targets) != 1 or targets[0][0].finished_at is not None:
        raise Refused("Select one, of a service that is active.")
    if question := page.ask_first(request, selected, "Its replicas are replaced one by one."):
        return question
    ((seen, num),) = targets
    with transaction.atomic():
        run = roll_back(seen.project, seen.name, num, actor=actor_of(request))
        if run.id != seen.id:
            raise Refused(f"Service '{seen}' has just finished, and left its name to another.")
    page.message_user(request, f"Rolling '{run}' back, as deployment {run.deployment_num}.")
    return HttpResponseRedirect(page_url(Run, run.id))
