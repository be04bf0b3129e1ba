"""Nebius's errors as the typed ones. A call and an operation fail with the same kind of status."""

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


class Unreachable(Fatal):
    """The call was never sent."""


class SignedOut(NotAllowed):
    """The token was refused, which says nothing of roles."""


_BY_DETAIL: dict[str, type[BackendError]] = {
    "not_enough_resources": NoCapacity,
    "quota_failure": OverQuota,
    "too_many_requests": Throttled,
    "operation_conflict": Busy,
}
_BY_CODE: dict[str, type[BackendError]] = {
    "UNAUTHENTICATED": SignedOut,
    "PERMISSION_DENIED": NotAllowed,
    "NOT_FOUND": Missing,
    "ALREADY_EXISTS": Exists,
    "RESOURCE_EXHAUSTED": Throttled,  # Without a detail, it is a proxy's 429.
    "INVALID_ARGUMENT": Fatal,
    "FAILED_PRECONDITION": Fatal,
    "OUT_OF_RANGE": Fatal,
    "UNIMPLEMENTED": Fatal,
}
# gRPC's words for a call that it never sent.
_NOT_SENT = ("failed to connect to all addresses", "dns resolution failed", "errors resolving")


def refusal(status: Any) -> BackendError:
    words = (status.message or "").lower()
    if status.code.name == "UNAVAILABLE" and words.startswith(_NOT_SENT):
        return Unreachable(f"Nebius cannot be reached: {_described(status)} Check the server's network.")
    if status.code.name == "DEADLINE_EXCEEDED":
        return Unsure("Nebius did not answer in time.")
    kind = _kind_in_details(status) or _BY_CODE.get(status.code.name, Unsure)
    return kind(f"Nebius says: {_described(status)}")


def failure_of(operation: Any) -> BackendError | None:
    """None while it runs, too. It is over once it fails, so repeating the call would change nothing."""
    status = operation.status
    if status is None or status.code.name == "OK":
        return None
    kind = _kind_in_details(status)
    if kind not in (NoCapacity, OverQuota):
        kind = {"RESOURCE_EXHAUSTED": NoCapacity, "PERMISSION_DENIED": NotAllowed}.get(status.code.name)
    return (kind or Fatal)(f"Nebius says: {_described(status)}")


def raise_if_failed(operation: Any) -> None:
    if failure := failure_of(operation):
        raise failure


def _details(status: Any) -> list[Any]:
    return [error.details for error in status.service_errors if error.details is not None]


def _kind_in_details(status: Any) -> type[BackendError] | None:
    return next((_BY_DETAIL[it.field] for it in _details(status) if it.field in _BY_DETAIL), None)


def _described(status: Any) -> str:
    parts = [status.message or status.code.name]
    for detail in _details(status):
        if detail.field == "quota_failure":
            parts += [
                f"{it.quota} is {it.limit}, and {it.requested} were asked" for it in detail.value.violations
            ]
        elif detail.field == "bad_request":
            parts += [f"{it.field}: {it.message}" for it in detail.value.violations]
        elif detail.field == "not_enough_resources":
            parts += [it.message for it in detail.value.violations]
        elif detail.field == "permission_denied":
            parts.append(f"The service account lacks a role on {detail.value.resource_id}")
    text = ". ".join(dict.fromkeys(part.rstrip(". ") for part in parts if part))
    return f"{shortened(text)}."
