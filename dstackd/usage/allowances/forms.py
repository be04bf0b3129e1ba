"""The forms only read text. `AllowanceTerms` judges the values, as it does the API's."""

import re
from typing import Any

from django import forms
from pydantic import ValidationError

from dstackd.core.admin.pages import ProjectForm
from dstackd.core.errors import Refused
from dstackd.core.models import Allowance, User
from dstackd.core.models.base import choices_of
from dstackd.core.specs.problems import describe_error
from dstackd.core.specs.sharing import Discipline
from dstackd.usage.allowances.actions import settable_terms, terms_of
from dstackd.usage.allowances.terms import AllowanceTerms

_GPU_LIMIT = re.compile(r"(.+): *([0-9]{1,18})")


class GpuLimitsField(forms.CharField):
    def prepare_value(self, value: Any) -> Any:
        return describe_gpus(value) if isinstance(value, dict) else value

    def has_changed(self, initial: Any, data: Any) -> bool:
        return super().has_changed(self.prepare_value(initial), data)

    def clean(self, value: Any) -> dict[str, int]:
        limits = {}
        for part in filter(None, map(str.strip, super().clean(value).split(","))):
            if (match := _GPU_LIMIT.fullmatch(part)) is None:
                raise forms.ValidationError(f"'{part}' is not a name and a count, such as H100: 8.")
            if match[1] in limits:
                raise forms.ValidationError(f"'{match[1]}' is listed twice.")
            limits[match[1]] = int(match[2])
        return limits


class TermsForm(forms.Form):
    weight = forms.FloatField(help_text="Its share of the machines, against the others' weights.")
    max_gpus = GpuLimitsField(
        label="Max GPUs", required=False, max_length=2000, help_text="At a time, such as H100: 8, any: 16."
    )
    max_instances = forms.IntegerField(required=False, help_text="A limit that is empty is none.")
    max_active_runs = forms.IntegerField(required=False, help_text="That have machines at a time.")
    max_priority = forms.IntegerField(required=False)
    monthly_budget = forms.FloatField(required=False, help_text="In dollars, for each month in UTC.")
    warn_at_percent = forms.IntegerField(help_text="Of the budget.")
    stops_at_budget = forms.BooleanField(
        required=False, help_text="Stop running cloud work once it is spent."
    )
    discipline = forms.ChoiceField(
        choices=choices_of(Discipline), help_text="What a run that does not fit does to those behind it."
    )
    shares_fairly = forms.BooleanField(required=False, help_text="Among the project's users.")
    may_borrow = forms.BooleanField(required=False, help_text="Idle quota, for preemptible runs.")
    queue_duration = forms.CharField(
        required=False, help_text="How long any run may wait for room, in seconds or such as 12h."
    )

    @classmethod
    def of(cls, allowance: Allowance, actor: User, data: Any) -> "TermsForm":
        """With the fields that the actor may set in it."""
        form = cls(data, initial=terms_of(allowance))
        settable = settable_terms(actor, of_user=allowance.user_id is not None)
        form.fields = {name: form.fields[name] for name in settable}
        return form

    def changed_terms(self) -> AllowanceTerms:
        values = {
            name: self.cleaned_data[name] for name in self.changed_data if name in TermsForm.base_fields
        }
        try:
            return AllowanceTerms.model_validate(
                {name: None if it == "" else it for name, it in values.items()}
            )
        except ValidationError as error:
            raise Refused(f"{describe_error(error)}.") from None


class NewAllowanceForm(ProjectForm, TermsForm):
    user = forms.CharField(
        required=False, max_length=254, help_text="A member's name. Leave it empty for the whole project."
    )

    field_order = ["project", "user"]


def describe_gpus(limits: dict[str, int]) -> str:
    return ", ".join(f"{name}: {limit}" for name, limit in limits.items())
