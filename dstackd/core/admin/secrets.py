"""A value can be set here, and never read."""

from typing import Any

from django import forms
from django.contrib import admin
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse

from dstackd.core.access import secrets_role
from dstackd.core.actions.secrets import delete_secrets, set_secret
from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.pages import ProjectForm, actor_of
from dstackd.core.errors import AlreadyExists
from dstackd.core.models import Secret
from dstackd.core.text import quoted


class ValueForm(forms.Form):
    value = forms.CharField(
        strip=False,
        widget=forms.Textarea({"rows": 4, "autocomplete": "off", "spellcheck": "false"}),
        help_text="It is stored encrypted. No page shows it again, not even this one after an error.",
    )

    def clean_value(self) -> str:
        self.data = {name: self.data[name] for name in self.data if name != "value"}
        return str(self.cleaned_data["value"]).replace("\r\n", "\n")  # Browsers send every line end as CRLF.


class NewSecretForm(ProjectForm, ValueForm):
    name = forms.CharField(help_text="A run refers to it as ${{ secrets.NAME }}.")

    field_order = ["project", "name", "value"]


@admin.register(Secret)
class SecretAdmin(ReadOnlyAdmin[Secret]):
    view_role = action_role = secrets_role()
    list_display = ("name", "project")
    list_select_related = ("project",)
    list_filter = (("project", ProjectFilter),)
    search_fields = ("name", "project__name")
    ordering = ("project__name", "name")
    actions = ("change_value", "delete")
    fields = (*list_display, "id")
    big_columns = ("encrypted_value",)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        def add(form: NewSecretForm) -> Secret:
            project, name, value = (form.cleaned_data[field] for field in ("project", "name", "value"))
            if project.secrets.filter(name=name).exists():
                raise AlreadyExists(f"Secret '{name}' exists in project '{project}'. Change its value there.")
            return set_secret(project, name, value, actor=actor_of(request))

        return self.add_by(request, NewSecretForm(request, secrets_role()), add)

    @admin.action(description="Change value")
    def change_value(self, request: HttpRequest, selected: QuerySet[Secret]) -> HttpResponse | None:
        @transaction.atomic
        def change(form: ValueForm) -> str:
            for secret in selected:
                set_secret(secret.project, secret.name, form.cleaned_data["value"], actor=actor_of(request))
            return f"Changed {quoted(secret.name for secret in selected)}. Jobs that run keep the old value."

        return self.ask_for(request, selected, ValueForm, change)

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[Secret]) -> HttpResponse | None:
        if question := self.ask_first(request, selected, "Runs that refer to them can start no more jobs."):
            return question
        with transaction.atomic():
            for secret in selected:
                delete_secrets(secret.project, [secret.name], actor=actor_of(request))
        self.message_user(request, f"Deleted {quoted(secret.name for secret in selected)}.")
        return None
