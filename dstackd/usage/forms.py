"""What the usage page is to show."""

from datetime import date, timedelta
from functools import reduce
from typing import Any, cast

from django import forms
from django.http import HttpRequest
from django.utils import timezone

from dstackd.core.access import visible_projects
from dstackd.core.admin.pages import actor_of
from dstackd.core.errors import Refused
from dstackd.usage.reports import Grouping, entries_for, read_month

USUAL_MONTHS = 6

GROUPING_NAMES = {grouping: grouping.capitalize() for grouping in Grouping} | {Grouping.GPU: "GPU type"}


class MonthField(forms.CharField):
    widget = forms.TextInput({"type": "month", "placeholder": "YYYY-MM"})

    def clean(self, value: Any) -> date | None:
        try:
            return read_month(text) if (text := super().clean(value)) else None
        except Refused as refusal:
            raise forms.ValidationError(str(refusal)) from None


class UsageForm(forms.Form):
    first_month = MonthField(label="From", required=False)
    last_month = MonthField(label="Through", required=False)
    project = forms.ChoiceField(required=False)
    group_by = forms.TypedMultipleChoiceField(
        choices=GROUPING_NAMES.items(), coerce=Grouping, required=False, widget=forms.CheckboxSelectMultiple
    )

    def __init__(self, request: HttpRequest) -> None:
        today = timezone.now().date()
        first = reduce(lambda day, _: day.replace(day=1) - timedelta(days=1), range(USUAL_MONTHS - 1), today)
        usual = {
            "first_month": f"{first:%Y-%m}",
            "last_month": f"{today:%Y-%m}",
            "group_by": [Grouping.PROJECT],
        }
        super().__init__(request.GET or usual)
        self.user = actor_of(request)
        names = visible_projects(self.user).order_by("name").values_list("name", "name")
        cast(forms.ChoiceField, self.fields["project"]).choices = [("", "All"), *names]

    def clean(self) -> None:
        first, last, project = map(self.cleaned_data.get, ("first_month", "last_month", "project"))
        try:
            self.entries = entries_for(self.user, first, last, [project] if project else None)
        except Refused as refusal:
            raise forms.ValidationError(str(refusal)) from None

    @property
    def groupings(self) -> list[Grouping]:
        return [grouping for grouping in Grouping if grouping in self.cleaned_data["group_by"]]

    @property
    def is_one_month(self) -> bool:
        first = self.cleaned_data["first_month"]
        return first is not None and first == self.cleaned_data["last_month"]
