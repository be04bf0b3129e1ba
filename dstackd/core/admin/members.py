from typing import Any

from django import forms
from django.contrib import admin
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from dstackd.core.actions import members
from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.pages import access_to
from dstackd.core.admin.sections import Section
from dstackd.core.models import Member, ProjectRole
from dstackd.core.text import quoted


class RoleForm(forms.Form):
    role = forms.ChoiceField(choices=ProjectRole, initial=ProjectRole.USER)


@admin.register(Member)
class MemberAdmin(ReadOnlyAdmin[Member]):
    action_role = ProjectRole.MANAGER
    list_display = ("user", "project", "role")
    list_select_related = ("user", "project")
    list_filter = (("project", ProjectFilter), "role")
    search_fields = ("user__name", "project__name")
    ordering = ("project__name", "user__name")
    actions = ("change_role", "remove")
    fields = list_display
    id_fields = ("project_id", "user_id")
    table_columns = ("name", "role")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Member]:
        return super().get_queryset(request).filter(project__deleted_at=None)

    def sections(self, request: HttpRequest, row: Member) -> list[Section]:
        return []

    def name(self, member: Member) -> str:
        return member.user.name

    @admin.action(description="Change role")
    def change_role(self, request: HttpRequest, selected: QuerySet[Member]) -> HttpResponse | None:
        @transaction.atomic
        def change(form: Any) -> str:
            role = ProjectRole(form.cleaned_data["role"])
            for member in selected:
                members.add_members(access_to(request, member.project), {member.user: role})
            return f"Gave the role {role} to {quoted(member.user.name for member in selected)}."

        return self.ask_for(request, selected, RoleForm, change)

    @admin.action(description="Remove")
    def remove(self, request: HttpRequest, selected: QuerySet[Member]) -> HttpResponse | None:
        if question := self.ask_first(request, selected, "Their runs go on."):
            return question
        with transaction.atomic():
            for member in selected:
                members.remove_members(access_to(request, member.project), [member.user])
        self.message_user(request, f"Removed {quoted(member.user.name for member in selected)}.")
        return None
