from collections.abc import Sequence
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Count, QuerySet
from django.http import HttpRequest, HttpResponse

from dstackd.core.access import Access
from dstackd.core.actions import members, projects
from dstackd.core.admin.base import actor_of
from dstackd.core.admin.editing import EditableAdmin, RefusableForm, user_choice
from dstackd.core.models import Member, Project, ProjectRole, User
from dstackd.core.text import quoted


class NewProjectForm(RefusableForm):
    owner = user_choice(Project, "owner")


class MemberForm(forms.ModelForm):  # type: ignore[type-arg]  # Generic only in the stubs.
    user = user_choice(Member, "user")


class MemberInline(admin.TabularInline):  # type: ignore[type-arg]  # Generic only in the stubs.
    model = Member
    form = MemberForm
    fields = ("user", "role")
    ordering = ("user__name",)
    extra = 0

    def get_queryset(self, request: HttpRequest) -> QuerySet[Member]:
        return super().get_queryset(request).select_related("project", "user")


@admin.register(Project)
class ProjectAdmin(EditableAdmin[Project]):
    list_display = ("name", "owner", "is_public", "member_count", "created_at")
    list_select_related = ("owner",)
    list_filter = ("is_public",)
    search_fields = ("name", "owner__name")
    ordering = ("-created_at", "-id")
    actions = ("delete",)

    add_fields = ("name", "owner", "is_public")
    fields = (*add_fields, "created_at", "id")
    readonly_fields = ("name", "owner", "created_at", "id")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Project]:
        return super().get_queryset(request).filter(deleted_at=None).annotate(member_count=Count("members"))

    @admin.display(description="members", ordering="member_count")
    def member_count(self, project: Any) -> int:
        return int(project.member_count)

    def get_form(self, request: HttpRequest, obj: Project | None = None, *args: Any, **kwargs: Any) -> Any:
        return super().get_form(request, obj, *args, form=self.form if obj else NewProjectForm, **kwargs)

    def get_changeform_initial_data(self, request: HttpRequest) -> dict[str, Any]:
        return {"owner": actor_of(request).id}

    def get_inlines(self, request: HttpRequest, obj: Project | None) -> Any:
        return [MemberInline] if obj else []  # A new project's one member is its owner.

    def save_model(self, request: HttpRequest, obj: Project, form: RefusableForm, change: bool) -> None:
        actor = actor_of(request)
        if not change:
            # Django's answer links to the form's own row, which is never stored.
            obj.id = projects.create_project(
                obj.name, owner=obj.owner, is_public=obj.is_public, actor=actor
            ).id
        elif form.has_changed():
            projects.update_project(obj, is_public=obj.is_public, actor=actor)

    def save_formset(self, request: HttpRequest, form: RefusableForm, formset: Any, change: bool) -> None:
        """Apply only what was edited, so that a member who joined since the page was loaded stays."""
        edited: Sequence[MemberForm] = [row for row in formset if row.has_changed()]
        kept = [row.cleaned_data for row in edited if row not in formset.deleted_forms]
        roles = {row["user"]: ProjectRole(row["role"]) for row in kept}
        before = User.objects.filter(id__in=[row.initial["user"] for row in edited if "user" in row.initial])
        access = Access(actor_of(request), form.instance, ProjectRole.ADMIN)
        members.add_members(access, roles)  # First, so that one admin can take over from another.
        members.remove_members(access, set(before) - set(roles))

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[Project]) -> HttpResponse | None:
        warning = "Their secrets are erased. Their runs and events stay."
        if question := self.ask_first(request, selected, warning):
            return question
        if doomed := list(selected):
            projects.delete_projects(doomed, actor=actor_of(request))
            self.message_user(request, f"Deleted {quoted(project.name for project in doomed)}.")
        return None
