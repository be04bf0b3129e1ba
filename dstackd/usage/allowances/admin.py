from functools import partial
from typing import Any

from django.contrib import admin
from django.db import transaction
from django.db.models import F, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from dstackd.core.actions.members import find_user
from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.cells import badge, dollars, duration
from dstackd.core.admin.pages import access_to, actor_of, has_role
from dstackd.core.admin.sections import Facts, Section
from dstackd.core.errors import AlreadyExists
from dstackd.core.models import Allowance, ProjectRole
from dstackd.core.specs.sharing import month_of
from dstackd.usage.allowances.actions import delete_allowance, set_allowance
from dstackd.usage.allowances.forms import NewAllowanceForm, TermsForm, describe_gpus
from dstackd.usage.allowances.terms import AllowanceTerms
from dstackd.usage.spending import load_spending


@admin.register(Allowance)
class AllowanceAdmin(ReadOnlyAdmin[Allowance]):
    action_role = ProjectRole.ADMIN
    list_display = (
        *("holder", "project", "weight", "gpus"),
        *("max_instances", "max_active_runs", "max_priority", "budget"),
    )
    list_select_related = ("project", "user")
    list_filter = (("project", ProjectFilter),)
    search_fields = ("user__name", "project__name")
    ordering = ("project__name", F("user__name").asc(nulls_first=True))
    actions = ("edit", "delete")
    fields = (*list_display, "warn_at_percent", "stops_at_budget")
    id_fields = ("project_id", "user_id")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Allowance]:
        return super().get_queryset(request).filter(project__deleted_at=None, user__deleted_at=None)

    def offered(self, request: HttpRequest, row: Allowance) -> list[str]:
        may_delete = row.user_id is not None or actor_of(request).is_global_admin
        return [action for action in super().offered(request, row) if action != "delete" or may_delete]

    def sections(self, request: HttpRequest, row: Allowance) -> list[Section]:
        spent = load_spending([row], month_of(timezone.now()))[row]
        sections: list[Section] = [Facts({"spent": dollars(spent)}, "This month")]
        if row.user_id is None:
            wait = row.project.queue_duration
            queue = self.cells_by_header(request, row, ("discipline", "shares_fairly", "may_borrow"))
            sections.append(Facts(queue | {"queue duration": duration(wait) if wait else "-"}, "Queue"))
        return sections

    @admin.display(description="for")
    def holder(self, allowance: Allowance) -> str:
        return allowance.user.name if allowance.user else "the whole project"

    @admin.display(description="max GPUs")
    def gpus(self, allowance: Allowance) -> str:
        return describe_gpus(allowance.max_gpus) or "-"

    def budget(self, allowance: Allowance) -> str:
        if allowance.monthly_budget is None:
            return "-"
        now = timezone.now()
        text = f"{dollars(allowance.spent_in_month(now))} of {dollars(allowance.monthly_budget)}"
        if allowance.has_spent(100, now):
            return badge(text, "bad")
        return badge(text, "waiting") if allowance.has_spent(allowance.warn_at_percent, now) else text

    def has_add_permission(self, request: HttpRequest) -> bool:
        return has_role(request, ProjectRole.ADMIN)

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        def add(form: NewAllowanceForm) -> Allowance:
            project, name = form.cleaned_data["project"], form.cleaned_data["user"]
            user = find_user(name) if name else None
            for existing in project.allowances.filter(user=user):
                raise AlreadyExists(f"The allowance of {existing} exists. Edit it there.")
            return set_allowance(access_to(request, project), user, form.changed_terms())

        defaults = AllowanceTerms().model_dump(mode="json")
        return self.add_by(request, NewAllowanceForm(request, ProjectRole.ADMIN, initial=defaults), add)

    @admin.action(description="Edit")
    def edit(self, request: HttpRequest, selected: QuerySet[Allowance]) -> HttpResponse | None:
        allowance = self.only_one(selected)

        def change(form: TermsForm) -> str:
            set_allowance(access_to(request, allowance.project), allowance.user, form.changed_terms())
            return f"Changed the allowance of {allowance}."

        return self.ask_for(request, selected, partial(TermsForm.of, allowance, actor_of(request)), change)

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[Allowance]) -> HttpResponse | None:
        if question := self.ask_first(request, selected, "Their quotas and budgets no longer hold."):
            return question
        with transaction.atomic():
            for allowance in (doomed := list(selected)):
                delete_allowance(access_to(request, allowance.project), allowance.user)
        self.message_user(request, f"Deleted the allowance of {', '.join(map(str, doomed))}.")
        return None
