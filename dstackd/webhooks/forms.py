from typing import Any, cast

from django import forms
from django.http import QueryDict

from dstackd.core.access import projects_of
from dstackd.core.models import Project, ProjectRole, TargetKind, User
from dstackd.webhooks.admission import statuses_of
from dstackd.webhooks.models import Format, Webhook


class _Ticks(forms.CheckboxSelectMultiple):
    template_name = "admin/ticks.html"


def _ticks(words: list[str], help_text: str) -> forms.Field:
    choices = [(word, word) for word in words]
    return forms.MultipleChoiceField(choices=choices, required=False, widget=_Ticks, help_text=help_text)


class WebhookForm(forms.Form):
    url = forms.CharField(
        label="URL",
        required=False,
        widget=forms.TextInput({"autocomplete": "off", "spellcheck": "false"}),
        help_text="It is stored encrypted, and only its host is shown again.",
    )
    format = forms.ChoiceField(choices=Format.choices)
    kinds = _ticks(TargetKind.values[::-1], "What the events are about. With none ticked, everything.")
    statuses = _ticks(statuses_of([]), "Only steps to these. For failed runs, tick “run” and “failed”.")

    @classmethod
    def of(cls, webhook: Webhook) -> type["WebhookForm"]:
        class Filled(WebhookForm):
            def __init__(self, data: QueryDict | None) -> None:
                super().__init__(
                    data, initial={name: getattr(webhook, name) for name in ("format", "kinds", "statuses")}
                )
                self.fields["url"].help_text = f"Leave it empty to keep the one at {webhook.origin}."

        return Filled


class NewWebhookForm(WebhookForm):
    project = forms.ModelChoiceField(Project.objects.none(), label="Events of", empty_label=None)
    name = forms.CharField()

    field_order = ["project", "name"]

    def __init__(self, user: User, data: QueryDict | None) -> None:
        super().__init__(data)
        self.fields["url"].required = True
        project = cast(Any, self.fields["project"])
        if user.is_global_admin:
            project.required, project.empty_label = False, "the whole server"
        project.queryset = projects_of(user, ProjectRole.ADMIN).order_by("name")
