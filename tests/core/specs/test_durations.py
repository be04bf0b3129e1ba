from dstackd.core.specs.durations import Duration, DurationOrOff, IdleDuration, OffByDefaultDuration
from tests.support.spec_cases import cases, only_problem, parse

ACCEPTED = {
    "a number": (Duration, "90", 90),
    "a number in quotes": (Duration, "'90'", 90),
    "seconds": (Duration, "10s", 10),
    "a space before the unit": (Duration, "5 m", 300),
    "weeks": (Duration, "2w", 14 * 86400),
    "zero is not off": (DurationOrOff, "0", 0),
    "a bare off": (DurationOrOff, "off", "off"),
    "a quoted off": (DurationOrOff, "'off'", "off"),
    "on is the default": (DurationOrOff, "on", None),
    "idle, off": (IdleDuration, "off", -1),
    "idle, off on the wire": (IdleDuration, "-1", -1),
    "off is the default": (OffByDefaultDuration, "off", None),
}

REFUSED = {
    "negative": (DurationOrOff, "-10", "cannot be negative"),
    "negative with a unit": (Duration, "-5m", "cannot be negative"),
    "minus one outside idle": (DurationOrOff, "-1", "cannot be negative"),
    "idle below minus one": (IdleDuration, "-2", "cannot be negative"),
    "two units": (Duration, "1h30m", "a whole number with a unit"),
    "off where it has no meaning": (Duration, "off", "a whole number with a unit"),
    "too long for a date": (Duration, "999999w", "100 years"),
}


@cases(("annotation", "text", "expected"), ACCEPTED)
def test_durations_become_seconds(annotation, text, expected):
    assert parse(annotation, text) == expected


@cases(("annotation", "text", "expected"), REFUSED)
def test_refusal_names_the_cause(annotation, text, expected):
    assert expected in only_problem(annotation, text)
