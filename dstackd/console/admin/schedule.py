"""The sweeps, in place of django-celery-beat's pages, which would let anything be scheduled with no event."""

from datetime import timedelta

from django import forms
from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django_celery_beat import models as beat

from dstackd import schedule
from dstackd.core.admin.base import ReadOnlyAdmin
from dstackd.core.admin.cells import badge, duration
from dstackd.core.admin.pages import actor_of
from dstackd.core.admin.sections import Section
from dstackd.core.text import quoted

admin.site.unregister(
    [beat.PeriodicTask, beat.IntervalSchedule, beat.CrontabSchedule, beat.ClockedSchedule, beat.SolarSchedule]
)


class IntervalForm(forms.Form):
    seconds = forms.IntegerField(
        label="Seconds between two sweeps",
        min_value=1,
        max_value=7 * 86400,
        help_text="New work starts at once. A sweep finds what is due, or what a lost message left.",
    )


@admin.register(beat.PeriodicTask)
class SweepAdmin(ReadOnlyAdmin[beat.PeriodicTask]):
    view_role = action_role = None
    list_display = ("name", "state", "every", "by_default")
    list_select_related = ("interval",)
    search_fields = ("name",)
    ordering = ("name",)
    actions = ("change_interval", "run_now", "pause", "resume")
    fields = list_display
    id_fields = ()

    def buttons(self, row: beat.PeriodicTask) -> tuple[str, ...]:
        return ("change_interval", "run_now", "pause" if row.enabled else "resume")

    def sections(self, request: HttpRequest, row: beat.PeriodicTask) -> list[Section]:
        return []

    def state(self, sweep: beat.PeriodicTask) -> str:
        return badge("active") if sweep.enabled else badge("paused", "bad")

    def every(self, sweep: beat.PeriodicTask) -> str:
        return duration(sweep.interval.schedule.run_every) if sweep.interval else str(sweep.scheduler)

    def by_default(self, sweep: beat.PeriodicTask) -> str:
        seconds = schedule.SWEEP_SECONDS.get(sweep.task)
        return duration(timedelta(seconds=seconds)) if seconds else "-"

    @admin.action(description="Change interval")
    def change_interval(
        self, request: HttpRequest, selected: QuerySet[beat.PeriodicTask]
    ) -> HttpResponse | None:
        def change(form: IntervalForm) -> str:
            schedule.set_interval(selected, form.cleaned_data["seconds"], actor=actor_of(request))
            return f"Changed the interval of {quoted(sweep.name for sweep in selected)}."

        return self.ask_for(request, selected, IntervalForm, change)

    @admin.action(description="Run now")
    def run_now(self, request: HttpRequest, selected: QuerySet[beat.PeriodicTask]) -> None:
        schedule.run_now(selected, actor=actor_of(request))
        self.message_user(request, f"Started {quoted(sweep.name for sweep in selected)}.")

    @admin.action(description="Pause")
    def pause(self, request: HttpRequest, selected: QuerySet[beat.PeriodicTask]) -> HttpResponse | None:
        warning = "Its retries, time limits and clean-up then wait, and machines may be left running."
        if question := self.ask_first(request, selected, warning):
            return question
        schedule.set_enabled(selected, enabled=False, actor=actor_of(request))
        self.message_user(request, f"Paused {quoted(sweep.name for sweep in selected)}.")
        return None

    @admin.action(description="Resume")
    def resume(self, request: HttpRequest, selected: QuerySet[beat.PeriodicTask]) -> None:
        schedule.set_enabled(selected, enabled=True, actor=actor_of(request))
        self.message_user(request, f"Resumed {quoted(sweep.name for sweep in selected)}.")
