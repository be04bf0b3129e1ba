"""Django's clock, moved only by being read, so that a stall of the machine is no time in a test's story."""

from datetime import UTC, datetime, timedelta
from itertools import count
from types import SimpleNamespace

TICK_SECONDS = 0.0001


class _AnyDatetime(type):
    def __instancecheck__(cls, value):
        return isinstance(value, datetime)


def hold_clock(monkeypatch):
    began_at, readings = datetime.now(UTC), count()

    def elapsed():
        return next(readings) * TICK_SECONDS

    class Held(metaclass=_AnyDatetime):
        @staticmethod
        def now(tz):
            return (began_at + timedelta(seconds=elapsed())).astimezone(tz)

    # Beneath `timezone.now`, since the models' defaults keep that function itself.
    monkeypatch.setattr("django.utils.timezone.datetime", Held)
    # These add the length of a call to the time that they were given.
    for module in ("dstackd.webhooks.sending", "fleets.cloud.passes", "fleets.volumes.steps"):
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(monotonic=elapsed))
