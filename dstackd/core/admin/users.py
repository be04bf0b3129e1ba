from typing import Any

from django.contrib import admin
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html_join

from dstackd.core.actions import identities, tokens, users
from dstackd.core.admin.editing import EditableAdmin, RefusableForm
from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.sections import Section, page_url
from dstackd.core.admin.tokens import show_once
from dstackd.core.models import GlobalRole, Project, Token, User
from dstackd.core.text import quoted


@admin.register(User)
class UserAdmin(EditableAdmin[User]):
    view_role = action_role = None

    list_display = ("name", "email", "global_role", "is_active", "created_at")
    list_filter = ("global_role", "is_active")
    search_fields = ("name", "email")
    ordering = ("-created_at", "-id")
    actions = ("refresh_token", "unlink", "delete")

    add_fields = ("name", "email", "global_role", "is_active")
    fields = (*add_fields, "projects", "single_sign_on", "created_at", "id")
    readonly_fields = ("name", "projects", "single_sign_on", "created_at", "id")

    def get_queryset(self, request: HttpRequest) -> QuerySet[User]:
        return super().get_queryset(request).filter(deleted_at=None)

    def projects(self, user: User) -> str:
        memberships = user.memberships.filter(project__deleted_at=None).order_by("project__name")
        entries = memberships.values_list("project_id", "project__name", "role")
        links = [(page_url(Project, project_id), name, role) for project_id, name, role in entries]
        return format_html_join(", ", '<a href="{}">{}</a> ({})', links) or "-"

    @admin.display(description="single sign-on")
    def single_sign_on(self, user: User) -> str:
        return ", ".join(map(str, user.identities.order_by("issuer"))) or "-"

    def buttons(self, row: User) -> list[str]:
        return [action for action in self.actions if action != "unlink" or row.identities.exists()]

    def sections(self, request: HttpRequest, row: User) -> list[Section]:
        return [self.table_of(Token, request, row), *super().sections(request, row)]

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
        return show_once(request, [tokens.create_token(user, actor=actor_of(request))])

    @admin.action(description="Refresh token")
    def refresh_token(self, request: HttpRequest, selected: QuerySet[User]) -> HttpResponse:
        warning = "All their tokens stop working at once, and they are signed out of the admin."
        if question := self.ask_first(request, selected, warning):
            return question
        actor = actor_of(request)
        # The actor's own come last: a revoked token makes no other.
        in_order = sorted(selected, key=lambda user: (user.id == actor.id, user.id))
        with transaction.atomic():
            return show_once(request, [users.refresh_token(user, actor=actor) for user in in_order])

    @admin.action(description="Unlink single sign-on")
    def unlink(self, request: HttpRequest, selected: QuerySet[User]) -> HttpResponse | None:
        warning = "Whoever next signs in with their verified e-mail address becomes that user."
        if question := self.ask_first(request, selected, warning):
            return question
        for user in selected:
            identities.unlink_identities(user, actor=actor_of(request))
        self.message_user(request, f"Unlinked {quoted(user.name for user in selected)}.")
        return None

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[User]) -> HttpResponse | None:
        warning = "They lose their tokens, keys and memberships. Their runs and events stay."
        if question := self.ask_first(request, selected, warning):
            return question
        if names := [user.name for user in selected]:
            users.delete_users(names, actor=actor_of(request))
            self.message_user(request, f"Deleted {quoted(names)}.")
        return None
