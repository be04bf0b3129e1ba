from typing import Any

from django import forms
from django.contrib import admin
from django.db import transaction
from django.db.models import Count, Q, QuerySet
from django.http import HttpRequest, HttpResponse

from dstackd.core.actions import members, projects
from dstackd.core.admin.editing import EditableAdmin, RefusableForm
from dstackd.core.admin.members import RoleForm
from dstackd.core.admin.pages import access_to, actor_of, has_role
from dstackd.core.admin.sections import Section
from dstackd.core.models import Member, Project, ProjectRole
from dstackd.core.text import quoted


class NewMemberForm(RoleForm):
    user = forms.CharField(max_length=254, help_text="A user's name or e-mail address.")

    field_order = ["user"]


@admin.register(Project)
class ProjectAdmin(EditableAdmin[Project]):
    project_field = "id"
    action_role = ProjectRole.ADMIN
    action_roles = {
        "add_member": ProjectRole.MANAGER,
        "join": ProjectRole.VIEWER,
        "leave": ProjectRole.VIEWER,
    }
    list_display = ("name", "owner", "is_public", "member_count", "created_at")
    list_select_related = ("owner",)
    list_filter = ("is_public",)
    search_fields = ("name", "owner__name")
    ordering = ("-created_at", "-id")
    actions = ("add_member", "join", "leave", "delete")

    add_fields = ("name", "is_public")
    fields = ("name", "owned_by", "is_public", "created_at", "id")
    readonly_fields = ("name", "owned_by", "created_at", "id")

    def scope(self, request: HttpRequest, role: ProjectRole | None) -> Q:
        own = super().scope(request, role)
        return own | Q(is_public=True) if own and role == ProjectRole.VIEWER else own

    def get_queryset(self, request: HttpRequest) -> QuerySet[Project]:
        return super().get_queryset(request).filter(deleted_at=None).annotate(member_count=Count("members"))

    def has_add_permission(self, request: HttpRequest) -> bool:
        return True

    def offered(self, request: HttpRequest, row: Project) -> list[str]:
        needless = "join" if row.members.filter(user=actor_of(request)).exists() else "leave"
        return [action for action in super().offered(request, row) if action != needless]

    def sections(self, request: HttpRequest, row: Project) -> list[Section]:
        if not has_role(request, ProjectRole.VIEWER, row.id):
            return []
        return [self.table_of(Member, request, row), *super().sections(request, row)]

    @admin.display(description="owner")
    def owned_by(self, project: Project) -> str:
        return project.owner.name

    @admin.display(description="members", ordering="member_count")
    def member_count(self, project: Any) -> int:
        return int(project.member_count)

    def save_model(self, request: HttpRequest, obj: Project, form: RefusableForm, change: bool) -> None:
        actor = actor_of(request)
        if not change:
            # Django's answer links to the form's own row, which is never stored.
            obj.id = projects.create_project(obj.name, owner=actor, is_public=obj.is_public, actor=actor).id
        elif form.has_changed():
            projects.update_project(obj, is_public=obj.is_public, actor=actor)

    @admin.action(description="Add member")
    def add_member(self, request: HttpRequest, selected: QuerySet[Project]) -> HttpResponse | None:
        @transaction.atomic
        def add(form: NewMemberForm) -> str:
            user, role = members.find_user(form.cleaned_data["user"]), ProjectRole(form.cleaned_data["role"])
            for project in selected:
                members.add_members(access_to(request, project), {user: role})
            return f"'{user}' has the role {role}."

        return self.ask_for(request, selected, NewMemberForm, add)

    @admin.action(description="Join")
    @transaction.atomic
    def join(self, request: HttpRequest, selected: QuerySet[Project]) -> None:
        actor = actor_of(request)
        for project in selected.exclude(members__user=actor):
            members.add_members(access_to(request, project), {actor: ProjectRole.USER})
        self.message_user(request, f"You are a member of {quoted(project.name for project in selected)}.")

    @admin.action(description="Leave")
    def leave(self, request: HttpRequest, selected: QuerySet[Project]) -> HttpResponse | None:
        if question := self.ask_first(request, selected, "Your runs there go on."):
            return question
        with transaction.atomic():
            for project in selected:
                members.remove_members(access_to(request, project), [actor_of(request)])
        self.message_user(request, f"You have left {quoted(project.name for project in selected)}.")
        return None

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[Project]) -> HttpResponse | None:
        warning = "Their secrets are erased. Their runs and events stay."
        if question := self.ask_first(request, selected, warning):
            return question
        if doomed := list(selected):
            projects.delete_projects(doomed, actor=actor_of(request))
            self.message_user(request, f"Deleted {quoted(project.name for project in doomed)}.")
        return None
