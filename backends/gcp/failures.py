"""GCP's errors as the typed ones. It spells a cause `quotaExceeded` at once, and `QUOTA_EXCEEDED` later."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from backends.errors import (
    BackendError,
    Busy,
    Exists,
    Fatal,
    Missing,
    NoCapacity,
    NotAllowed,
    OverQuota,
    Throttled,
    Unsure,
    shortened,
)

# The quota is refilled on the minute, by Google's clock. A refused call costs nothing.
THROTTLED_PAUSE = timedelta(seconds=5)


_BY_CAUSE: dict[str, type[BackendError]] = {
    "zoneresourcepoolexhausted": NoCapacity,
    "zoneresourcepoolexhaustedwithdetails": NoCapacity,
    "resourcepoolexhausted": NoCapacity,
    "ipspaceexhausted": NoCapacity,
    "ipspaceexhaustedwithdetails": NoCapacity,
    "quotaexceeded": OverQuota,
    "ratelimitexceeded": Throttled,
    "userratelimitexceeded": Throttled,
    "resourceoperationrateexceeded": Throttled,
    "resourcenotready": Busy,
    "notfound": Missing,
    "resourcenotfound": Missing,
    "alreadyexists": Exists,
    "resourcealreadyexists": Exists,
}
_BY_STATUS: dict[int, type[BackendError]] = {401: NotAllowed, 403: NotAllowed, 408: Unsure, 429: Throttled}


def refusal(status: int, causes: Iterable[str], words: str) -> BackendError:
    known = (_BY_CAUSE.get(cause.replace("_", "").lower()) for cause in causes)
    kind = next(filter(None, known), None) or _BY_STATUS.get(status, Unsure if status >= 500 else Fatal)
    message = f"GCP says: {shortened(words)}"
    return Throttled(message, retry_after=THROTTLED_PAUSE) if kind is Throttled else kind(message)


def failure_of(operation: Any) -> BackendError | None:
    if not (errors := operation.error.errors):
        return None
    words = " ".join(f"{error.message} ({error.code})" for error in errors)
    return refusal(operation.http_error_status_code, (error.code for error in errors), words)
