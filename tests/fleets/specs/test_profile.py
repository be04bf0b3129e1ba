from datetime import datetime

from fleets.specs.profile import Profile, Schedule
from tests.support.spec_cases import cases, only_problem, parse

# 2026-01-05 is a Monday.
TRIGGERS = {
    "later today": (["30 14 * * *"], "2026-01-05T12:00Z", "2026-01-05T14:30:00+00:00"),
    "strictly after": (["0 12 * * *"], "2026-01-05T12:00Z", "2026-01-06T12:00:00+00:00"),
    "just before": (["0 12 * * *"], "2026-01-05T11:59:59.999999Z", "2026-01-05T12:00:00+00:00"),
    "in UTC": (["0 12 * * *"], "2026-01-05T13:00+02:00", "2026-01-05T12:00:00+00:00"),
    "weekday 0 is Monday": (["0 0 * * 0"], "2026-01-05T12:00Z", "2026-01-12T00:00:00+00:00"),
    "the earliest of several": (["0 0 1 * *", "0 0 9 * *"], "2026-01-05T12:00Z", "2026-01-09T00:00:00+00:00"),
    "a rare date": (["0 0 29 2 sun"], "2032-03-01T00:00Z", "2060-02-29T00:00:00+00:00"),
    "never": (["0 0 30 2 *"], "2026-01-05T12:00Z", None),
}

REFUSED = {
    "a negative duration": ("max_duration: -10", "max_duration: A duration cannot be negative"),
    "no events": ("retry: {on_events: []}", "retry.on_events: "),
    "retry is yes, no or a mapping": ("retry: sometimes", "retry: "),
    "a bad cron": ("schedule: {cron: 61 * * * *}", "schedule.cron.0: Not a cron expression"),
    "a short window": (
        "utilization_policy: {min_gpu_utilization: 5, time_window: 1m}",
        "utilization_policy.time_window: Input should be greater than or equal to 300",
    ),
    "a reference with three parts": ("fleets: [a/b/c]", "fleets.0: Write a reference as"),
    "half a selector": ("instances: [{fleet: a}]", "instances.0.instance: Field required"),
    "no selector": ("instances: [{}]", "instances.0: Select an instance by"),
    "options twice": ("backend_options: [{type: vastai}, {type: vastai}]", "backend_options: 2 entries"),
    "a quote in a tag": ("""tags: {a: "it's"}""", "tags.a: A tag's value"),
}


@cases(("cron", "moment", "expected"), TRIGGERS)
def test_next_trigger(cron, moment, expected):
    trigger = Schedule(cron=cron).next_after(datetime.fromisoformat(moment))
    assert (trigger and trigger.isoformat()) == expected


@cases(("text", "expected"), REFUSED)
def test_refusal_names_the_field(text, expected):
    assert only_problem(Profile, text).startswith(expected)


def test_references_print_as_they_are_written():
    assert [str(fleet) for fleet in parse(Profile, "fleets: [a, b/c]").fleets] == ["a", "b/c"]
