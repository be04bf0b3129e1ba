"""Vast.ai's refusals as the typed errors. A wrong key may come as a 404, and a refusal as a 200."""

import re
from collections.abc import Iterable

from backends.errors import (
    BackendError,
    Fatal,
    Missing,
    NoBalance,
    NoCapacity,
    NotAllowed,
    Throttled,
    Unsure,
)
from backends.http import MAX_TEXT_LENGTH, Answer


class SearchesSpent(Throttled):
    """The day's quota is. All other calls still work."""


_BY_WORDS: dict[str, type[BackendError]] = {
    "auth_error|invalid user key|session expired": NotAllowed,
    "no_such_ask|invalid_price|gpu conflict": NoCapacity,
    "insufficient_credit": NoBalance,
    "rate_limit_exceeded": Throttled,
    "no_such_instance|instance not found": Missing,
}
_BY_STATUS: dict[int, type[BackendError]] = {401: NotAllowed, 403: NotAllowed, 408: Unsure}


def refusal(answer: Answer, *, permission: str, secrets: Iterable[str]) -> BackendError:
    words = _words_of(answer)
    if not words and answer.status == 200:  # A launch has been known to answer so, and rent the machine.
        return Unsure("Vast.ai gave an answer that is neither a yes nor a no.")
    known = (kind for pattern, kind in _BY_WORDS.items() if re.search(pattern, words, re.IGNORECASE))
    kind = next(known, None) or _BY_STATUS.get(answer.status, Fatal)
    message = f"Vast.ai says: {printable(words, secrets).rstrip('.') or f'status {answer.status}'}."
    if kind is NotAllowed:
        message += f" The API key must be valid, and have the permission `{permission}`."
    return kind(message)


def printable(words: str, secrets: Iterable[str]) -> str:
    """The provider's words may quote a request, or the login that was in one."""
    for secret in secrets:
        words = words.replace(secret, "(hidden)")
    return re.sub(r"(-u \S+ -p) \S+", r"\1 (hidden)", " ".join(words.split()))[:MAX_TEXT_LENGTH]


def _words_of(answer: Answer) -> str:
    if not isinstance(body := answer.json, dict):
        return "" if answer.status == 200 else answer.data.decode(errors="replace")
    return ": ".join(str(body[key]) for key in ("error", "msg", "message", "detail") if body.get(key))
