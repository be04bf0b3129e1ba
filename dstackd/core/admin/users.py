from collections.abc import Mapping
from typing import Any

from django.contrib import admin
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html_join

from dstackd.core.actions import users
from dstackd.core.admin.base import actor_of
from dstackd.core.admin.editing import EditableAdmin, RefusableForm
from dstackd.core.admin.sections import page_url
from dstackd.core.models import GlobalRole, Project, User
from dstackd.core.text import quoted


@admin.register(User)
class UserAdmin(EditableAdmin[User]):
    list_display = ("name", "email", "global_role", "is_active", "created_at")
    list_filter = ("global_role", "is_active")
    search_fields = ("name", "email")
    ordering = ("-created_at", "-id")
    actions = ("refresh_token", "delete")

    add_fields = ("name", "email", "global_role", "is_active")
    fields = (*add_fields, "projects", "created_at", "id")
    readonly_fields = ("name", "projects", "created_at", "id")

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        return super().get_queryset(request).filter(deleted_at=None)

    def projects(self, user: User) -> str:
        memberships = user.memberships.filter(project__deleted_at=None).order_by("project__name")
        entries = memberships.values_list("project_id", "project__name", "role")
        links = [(page_url(Project, project_id), name, role) for project_id, name, role in entries]
        return format_html_join(", ", '<a href="{}">{}</a> ({})', links) or "-"

    def save_model(self, request: HttpRequest, obj: User, form: RefusableForm, change: bool) -> None:
        role, actor = GlobalRole(obj.global_role), actor_of(request)
        if not change:
            users.create_user(
                obj.name, global_role=role, email=obj.email, is_active=obj.is_active, actor=actor
            )
        elif form.has_changed():
            users.update_user(obj, global_role=role, email=obj.email, is_active=obj.is_active, actor=actor)

    def response_add(self, request: HttpRequest, obj: User, *args: Any, **kwargs: Any) -> HttpResponse:
        user = users.get_user(obj.name)
        return self._show_once(request, {user: users.add_token(user, actor=actor_of(request))})

    @admin.action(description="Refresh token")
    def refresh_token(self, request: HttpRequest, selected: QuerySet[User]) -> HttpResponse:
        warning = "Their present tokens stop working at once, and they are signed out of the admin."
        if question := self.ask_first(request, selected, warning):
            return question
        with transaction.atomic():
            tokens = {
                user: users.refresh_token(user, actor=actor_of(request)) for user in selected.order_by("id")
            }
        return self._show_once(request, tokens)

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[User]) -> HttpResponse | None:
        warning = "They lose their tokens, keys and memberships. Their runs and events stay."
        if question := self.ask_first(request, selected, warning):
            return question
        if names := [user.name for user in selected]:
            users.delete_users(names, actor=actor_of(request))
            self.message_user(request, f"Deleted {quoted(names)}.")
        return None

    def _show_once(self, request: HttpRequest, tokens: Mapping[User, str]) -> HttpResponse:
        """In the answer itself: a message after a redirect would pass through a cookie or the session."""
        return self.render(request, "admin/tokens.html", "New token", tokens=tokens)
