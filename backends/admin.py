from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django import forms
from django.contrib import admin
from django.core.exceptions import PermissionDenied
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from backends import actions
from backends.configs import HIDDEN, present_yaml, read_yaml_entry, type_of, without_secrets
from backends.models import Account, CatalogueCopy
from backends.protocol import Json
from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.pages import ProjectForm, actor_of
from dstackd.core.admin.sections import Section, Text, page_url
from dstackd.core.errors import Refused
from dstackd.core.models import ProjectRole
from dstackd.core.text import quoted

_EXAMPLE = "type: aws\nregions: [us-east-1]\ncreds:\n  type: access_key\n  access_key: ...\n  secret_key: ..."


class ConfigForm(forms.Form):
    config_yaml = forms.CharField(
        label="Configuration",
        strip=False,
        help_text=f"An entry of backends in dstack's config.yml. {HIDDEN} keeps a stored secret.",
        widget=forms.Textarea({"rows": 20, "placeholder": _EXAMPLE, "spellcheck": "false"}),
    )


class NewBackendForm(ProjectForm, ConfigForm):
    field_order = ["project"]


@admin.register(Account)
class AccountAdmin(ReadOnlyAdmin[Account]):
    """It has forms of its own: Django's save in a transaction, where no provider may be called."""

    view_role = action_role = ProjectRole.ADMIN
    list_display = ("name", "project", "provider_id", "offers", "last_survey", "trouble")
    list_select_related = ("project", "stock")
    list_filter = (("project", ProjectFilter),)
    search_fields = ("name", "project__name", "provider_id")
    ordering = ("project__name", "name")
    actions = ("edit", "refresh", "delete")
    fields = (*list_display[1:], "catalogue", "created_at", "id")
    big_columns = ("stock__packed_listings", "stock__inquiries", "stock__questions")

    def get_queryset(self, request: HttpRequest) -> QuerySet[Account]:
        return super().get_queryset(request).filter(deleted_at=None)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def sections(self, request: HttpRequest, row: Account) -> list[Section]:
        return [Text("Configuration", present_yaml(row)), *super().sections(request, row)]

    def offers(self, account: Account) -> int:
        return account.stock.listing_count

    def last_survey(self, account: Account) -> str:
        return f"{at:%Y-%m-%d %H:%M:%S} UTC" if (at := account.stock.surveyed_at) else "-"

    def trouble(self, account: Account) -> str:
        return account.stock.trouble or "-"

    def catalogue(self, account: Account) -> str:
        copy = CatalogueCopy.objects.defer("packed_text").filter(provider=account.name).first()
        if copy is None:
            return "-"
        version = f"version {copy.version}, " if copy.version else ""
        return f"{version}read {copy.fetched_at:%Y-%m-%d %H:%M} UTC, bad rows skipped: {copy.skipped}"

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        if not self.has_add_permission(request):
            raise PermissionDenied
        form = NewBackendForm(request, ProjectRole.ADMIN)

        def save(entry: Json) -> Account:
            return actions.create_backend(form.cleaned_data["project"], entry, actor=actor_of(request))

        return self._answer_form(request, form, save, "Add backend")

    @admin.action(description="Edit")
    def edit(self, request: HttpRequest, selected: QuerySet[Account]) -> HttpResponse:
        account = self.only_one(selected)
        sent = request.POST.copy() if "save" in request.POST else None
        form = ConfigForm(sent, initial={"config_yaml": present_yaml(account)})

        def save(entry: Json) -> Account:
            if type_of(entry) != account.name:
                raise Refused(f"The `type` must stay '{account}'. Add another backend instead.")
            return actions.update_backend(account.project, entry, actor=actor_of(request))

        title = f"Edit {account} of {account.project}"
        return self._answer_form(request, form, save, title, action="edit", rows=selected)

    @admin.action(description="Refresh now")
    def refresh(self, request: HttpRequest, selected: QuerySet[Account]) -> None:
        for account in selected:
            actions.request_survey(account)
        self.message_user(request, "The offers are being refreshed. Reload in a moment.")

    @admin.action(description="Delete")
    def delete(self, request: HttpRequest, selected: QuerySet[Account]) -> HttpResponse | None:
        warning = "Their credentials are erased. One that still has machines or volumes is not deleted."
        if question := self.ask_first(request, selected, warning):
            return question
        if doomed := list(selected):
            with transaction.atomic():
                for account in doomed:
                    actions.delete_backends(account.project, [account.name], actor=actor_of(request))
            self.message_user(request, f"Deleted {quoted(account.name for account in doomed)}.")
        return None

    def _answer_form(
        self, request: HttpRequest, form: Any, save: Callable[[Json], Account], title: str, **context: object
    ) -> HttpResponse:
        if form.is_valid():
            try:
                account = save(read_yaml_entry(form.cleaned_data["config_yaml"]))
            except Refused as refusal:
                context["refusal"] = f"{refusal} No secret is sent back: enter it again, or go back a page."
            else:
                self.message_user(request, f"Saved '{account}'.")
                return HttpResponseRedirect(page_url(Account, account.id))
        if form.is_bound:
            typed, form.data["config_yaml"] = (
                form.data.get("config_yaml", ""),
                form.initial.get("config_yaml"),
            )
            with suppress(Refused):  # In text that does not parse, no secret can be told from the rest.
                form.data["config_yaml"] = without_secrets(read_yaml_entry(typed))
        return self.render(request, "admin/form.html", title, form=form, label="Check and save", **context)
