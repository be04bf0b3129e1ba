"""Each user's own tokens, and everyone's for a global admin."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from dstackd.core.actions import tokens
from dstackd.core.admin.base import ReadOnlyAdmin
from dstackd.core.admin.cells import badge, moment
from dstackd.core.admin.pages import actor_of, posted, render
from dstackd.core.admin.sections import Section, list_url
from dstackd.core.errors import Refused
from dstackd.core.models import ProjectRole, Token, User
from dstackd.core.models.users import MAX_TOKEN_NAME_LENGTH

_LIVES = {1: "in a day", 7: "in a week", 30: "in 30 days", 90: "in 90 days", 365: "in a year"}
_USUAL_DAYS = 90


class TokenForm(forms.Form):
    user = forms.ModelChoiceField(User.objects.existing().order_by("name"), empty_label=None)
    name = forms.CharField(
        max_length=MAX_TOKEN_NAME_LENGTH, help_text="What it is for, such as laptop or ci."
    )
    days = forms.TypedChoiceField(label="Expires", coerce=int, empty_value=None, required=False)

    def __init__(self, request: HttpRequest) -> None:
        actor = actor_of(request)
        super().__init__(posted(request), initial={"user": actor.id})
        if not actor.is_global_admin:
            del self.fields["user"]
        latest = actor.presented_token.expires_at if actor.presented_token else None
        lives = [it for it in _LIVES.items() if not latest or timezone.now() + timedelta(it[0]) < latest]
        longest = f"with the token that you signed in with, on {latest:%Y-%m-%d}" if latest else "never"
        days: Any = self.fields["days"]
        days.choices, days.initial = (
            [*lives, ("", longest)],
            _USUAL_DAYS if _USUAL_DAYS in dict(lives) else "",
        )


def show_once(request: HttpRequest, made: Sequence[tokens.NewToken]) -> HttpResponse:
    """In the answer itself: a message after a redirect would pass through a cookie or the session."""
    context = {"opts": Token._meta, "done_url": list_url(Token)}
    return render(request, "admin/tokens.html", "New token", tokens=made, **context)


@admin.register(Token)
class TokenAdmin(ReadOnlyAdmin[Token]):
    action_role = ProjectRole.VIEWER  # Which everyone passes. The scope does the rest.

    list_display = ("name", "user", "status", "created_by", "created", "expires", "last_used")
    list_select_related = ("user",)
    search_fields = ("name", "user__name")
    id_fields = ("id", "user_id")
    ordering = ("-created_at", "-id")
    actions = ("revoke",)

    fields = (*list_display, "id")
    table_columns = ("name", "status", "created_by", "created", "expires", "last_used")

    def scope(self, request: HttpRequest, role: ProjectRole | None) -> Q:
        actor = actor_of(request)
        return Q() if actor.is_global_admin else Q(user=actor.id)

    def sections(self, request: HttpRequest, row: Token) -> list[Section]:
        return []

    def status(self, token: Token) -> str:
        if token.is_expired:
            return badge("expired")
        return badge("active" if token.user.is_active else "user inactive")

    def created_by(self, token: Token) -> str:
        return token.origin or "-"

    @admin.display(ordering="created_at")
    def created(self, token: Token) -> str:
        return moment(token.created_at)

    @admin.display(ordering="expires_at")
    def expires(self, token: Token) -> str:
        return moment(token.expires_at) if token.expires_at else "never"

    @admin.display(ordering="last_used_at")
    def last_used(self, token: Token) -> str:
        return moment(token.last_used_at)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return True

    def add_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        form, actor = TokenForm(request), actor_of(request)
        if form.is_valid():
            fields = form.cleaned_data
            expires_at = timezone.now() + timedelta(fields["days"]) if fields["days"] else None
            try:
                new = tokens.create_token(
                    fields.get("user", actor), fields["name"], expires_at=expires_at, actor=actor
                )
            except Refused as refusal:
                form.add_error(None, str(refusal))
            else:
                return show_once(request, [new])
        return self.render(request, "admin/form.html", "New token", form=form, label="Create")

    @admin.action(description="Revoke")
    def revoke(self, request: HttpRequest, selected: QuerySet[Token]) -> HttpResponse | None:
        warning = "They stop working at once, and so do the sessions that were opened with them."
        if question := self.ask_first(request, selected, warning):
            return question
        if doomed := list(selected):
            survivors = tokens.revoke_tokens([token.id for token in doomed], actor=actor_of(request))
            self.message_user(request, f"Revoked {_listed(doomed)}.")
            if survivors:
                warning = f"These were made with what you revoked, and still work: {_listed(survivors)}."
                self.message_user(request, warning, messages.WARNING)
        return None


def _listed(rows: Sequence[Token]) -> str:
    return ", ".join(f"'{token}' of {token.user}" for token in rows)
