from collections.abc import Collection
from typing import Any

from django import forms
from django.contrib import admin
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from dstackd.core.admin.base import ProjectFilter, ReadOnlyAdmin
from dstackd.core.admin.cells import Tone, badge
from dstackd.core.admin.pages import actor_of, posted
from dstackd.core.admin.sections import Section, Text, list_url, page_url
from dstackd.core.models import ProjectRole
from dstackd.core.text import quoted
from dstackd.webhooks import actions
from dstackd.webhooks.forms import NewWebhookForm, WebhookForm
from dstackd.webhooks.models import Delivery, DeliveryStatus, Webhook
from dstackd.webhooks.payloads import render

_TONES: dict[str, Tone] = {
    DeliveryStatus.PENDING: "waiting",
    DeliveryStatus.DELIVERED: "good",
    DeliveryStatus.FAILED: "bad",
}


@admin.register(Webhook)
class WebhookAdmin(ReadOnlyAdmin[Webhook]):
    view_role = action_role = ProjectRole.ADMIN
    list_display = ("name", "events_of", "origin", "format", "filters", "state")
    list_select_related = ("project",)
    list_filter = (("project", ProjectFilter), "is_active")
    search_fields = ("name", "project__name")
    ordering = ("project__name", "name")
    actions = ("send_test", "edit", "switch_on", "switch_off", "new_secret", "delete")
    fields = (*list_display, "error", "dropped", "all_deliveries", "created_at", "id")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request)

    def buttons(self, row: Webhook) -> Collection[str]:
        needless = ["switch_on"] if row.is_active else ["switch_off", "send_test"]
        return [action for action in self.actions if action not in needless]

    def sections(self, request: HttpRequest, row: Webhook) -> list[Section]:
        return [self.table_of(Delivery, request, row)]

    @admin.display(description="deliveries")
    def all_deliveries(self, webhook: Webhook) -> str:
        return format_html('<a href="{}?q={}">Filter, and send again</a>', list_url(Delivery), webhook.id)

    @admin.display(description="events of", ordering="project__name")
    def events_of(self, webhook: Webhook) -> str:
        return webhook.project.name if webhook.project else "the whole server"

    @admin.display(description="filters")
    def filters(self, webhook: Webhook) -> str:
        return ": ".join(", ".join(words) for words in (webhook.kinds, webhook.statuses) if words) or "none"

    @admin.display(description="state")
    def state(self, webhook: Webhook) -> str:
        if not webhook.is_active:
            return badge("off")
        return badge("failing", "bad") if webhook.error else badge("active")

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        actor = actor_of(request)

        def add(form: NewWebhookForm) -> HttpResponse:
            return self._show_secrets(request, [actions.create_webhook(**form.cleaned_data, actor=actor)])

        return self.add_by(request, NewWebhookForm(actor, posted(request)), add)

    @admin.action(description="Send a test")
    @transaction.atomic
    def send_test(self, request: HttpRequest, selected: QuerySet[Webhook]) -> None:
        for webhook in selected.order_by("id"):
            actions.send_test(webhook.project, webhook.name, actor=actor_of(request))
        self.message_user(request, "The test is on its way. The webhook's deliveries show how it went.")

    @admin.action(description="Edit")
    def edit(self, request: HttpRequest, selected: QuerySet[Webhook]) -> HttpResponse | None:
        webhook = self.only_one(selected)

        def change(form: forms.Form) -> str:
            fields = form.cleaned_data | {"url": form.cleaned_data["url"] or None}
            actions.update_webhook(webhook.project, webhook.name, **fields, actor=actor_of(request))
            return f"Changed '{webhook}'."

        return self.ask_for(request, selected, WebhookForm.of(webhook), change)

    @admin.action(description="Switch on")
    def switch_on(self, request: HttpRequest, selected: QuerySet[Webhook]) -> None:
        self._switch(request, selected, is_active=True)

    @admin.action(description="Switch off")
    def switch_off(self, request: HttpRequest, selected: QuerySet[Webhook]) -> None:
        self._switch(request, selected, is_active=False)

    @admin.action(description="New secret")
    @transaction.atomic
    def new_secret(self, request: HttpRequest, selected: QuerySet[Webhook]) -> HttpResponse:
        if question := self.ask_first(request, selected, "The current secret signs too for 24 hours more."):
            return question
        actor = actor_of(request)
        rotated = [actions.rotate_secret(it.project, it.name, actor=actor) for it in selected.order_by("id")]
        return self._show_secrets(request, rotated)

    @admin.action(description="Delete")
    @transaction.atomic
    def delete(self, request: HttpRequest, selected: QuerySet[Webhook]) -> HttpResponse | None:
        if question := self.ask_first(request, selected, "Their deliveries go too, sent or not."):
            return question
        doomed = list(selected.order_by("id"))
        for webhook in doomed:
            actions.delete_webhooks(webhook.project, [webhook.name], actor=actor_of(request))
        self.message_user(request, f"Deleted {quoted(webhook.name for webhook in doomed)}.")
        return None

    @transaction.atomic
    def _switch(self, request: HttpRequest, selected: QuerySet[Webhook], *, is_active: bool) -> None:
        webhooks = list(selected.order_by("id"))
        for it in webhooks:
            actions.update_webhook(it.project, it.name, is_active=is_active, actor=actor_of(request))
        self.message_user(request, f"Switched {'on' if is_active else 'off'} {quoted(map(str, webhooks))}.")

    def _show_secrets(self, request: HttpRequest, secrets: list[tuple[Webhook, str]]) -> HttpResponse:
        """In the answer itself: a redirect would leave them in the session."""
        done_url = page_url(Webhook, secrets[0][0].id) if len(secrets) == 1 else list_url(Webhook)
        return self.render(
            request, "admin/webhook_secrets.html", "Signing secret", secrets=secrets, done_url=done_url
        )


@admin.register(Delivery)
class DeliveryAdmin(ReadOnlyAdmin[Delivery]):
    project_field = "webhook__project_id"
    view_role = action_role = ProjectRole.ADMIN
    id_fields = ("id", "webhook_id")
    table_columns = ("event", "about", "status_badge", "attempts", "error", "created_at", "due_at")
    list_display = ("event", "about", "webhook", "status_badge", "attempts", "error", "created_at")
    list_select_related = ("webhook",)
    list_filter = ("status",)
    search_fields = ("webhook__name",)
    sortable_by = ("created_at",)
    ordering = ("-created_at", "-id")
    actions = ("send_again",)
    fields = (*list_display, "attempted_at", "due_at", "event_id")

    def sections(self, request: HttpRequest, row: Delivery) -> list[Section]:
        return [Text("Body", render(row.payload, row.webhook.format, indent=2).decode())]

    @admin.display(description="event")
    def event(self, delivery: Delivery) -> str:
        return str(delivery)

    @admin.display(description="about")
    def about(self, delivery: Delivery) -> str:
        return ", ".join(target["name"] for target in delivery.payload["data"]["targets"]) or "-"

    @admin.display(description="status")
    def status_badge(self, delivery: Delivery) -> str:
        return badge(delivery.status, _TONES[delivery.status])

    @admin.action(description="Send again")
    @transaction.atomic
    def send_again(self, request: HttpRequest, selected: QuerySet[Delivery]) -> None:
        for webhook in Webhook.objects.filter(id__in=selected.values("webhook_id")).order_by("id"):
            ids = list(selected.filter(webhook=webhook).values_list("id", flat=True))
            actions.send_again(webhook.project, webhook.name, ids, actor=actor_of(request))
        self.message_user(request, "Sending again.")
