"""Values as the pages show them."""

from datetime import datetime, timedelta
from typing import Literal

from django.utils import timezone
from django.utils.html import format_html

Tone = Literal["good", "busy", "waiting", "bad", "quiet"]

_TONES: dict[Tone, str] = {
    "good": "active done idle healthy ok",
    "busy": "running busy",
    "waiting": "submitted pending provisioning pulling terminating warning",
    "bad": "failed failure unreachable",
}
_TONE_OF_STATUS = {status: tone for tone, statuses in _TONES.items() for status in statuses.split()}
_UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}


def tone_of(status: str) -> Tone:
    return _TONE_OF_STATUS.get(status, "quiet")


def badge(text: str, tone: Tone | None = None) -> str:
    return format_html('<span class="badge tone-{}">{}</span>', tone or tone_of(text), text)


def dollars(amount: float) -> str:
    return f"${amount:,.2f}"


def duration(span: timedelta) -> str:
    """In its two largest units, as in `3 h 20 min`."""
    rest = max(int(span.total_seconds()), 0)
    parts: list[str] = []
    for unit, seconds in _UNITS.items():
        count, rest = divmod(rest, seconds)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(filter(None, parts[:2])) or "0 s"


def moment(at: datetime | None) -> str:
    """The time in UTC, and its distance from now for whoever points at it."""
    if at is None:
        return "-"
    age = timezone.now() - at
    distance = f"{duration(age)} ago" if age >= timedelta() else f"in {duration(-age)}"
    text = f"{at:%Y-%m-%d %H:%M:%S}"
    return format_html('<time datetime="{}" title="UTC, {}">{}</time>', at.isoformat(), distance, text)
