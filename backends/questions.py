"""What live backends have lately been asked for offers. It keeps all processes from asking the same twice."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from backends.inquiries import FRESH_FOR, locked_stock
from backends.models import Account

SURVEY = ""  # The one question to a backend that takes no searches. The others are each a `Need.text`.
MAX_QUESTIONS = 32  # For each account.
KEPT_FOR = timedelta(hours=2)
TROUBLE_SHOWN_FOR = timedelta(minutes=2)


@dataclass(frozen=True)
class Question:
    asked_at: datetime
    is_open: bool = True  # Somebody is asking, or a worker is to.
    trouble: str = ""
    found: tuple[str, ...] = ()  # Instance types.

    def is_fresh(self, now: datetime) -> bool:
        return now - self.asked_at < FRESH_FOR


def read_questions(stored: Mapping[str, Any] | None) -> dict[str, Question]:
    return _adapter().validate_python(stored) if stored else {}


def trouble_of(questions: Mapping[str, Question], now: datetime) -> str:
    """Why the latest question has no answer, if it has none."""
    latest = max(questions.values(), key=lambda it: (it.asked_at, it.trouble), default=None)
    if latest is None or now - latest.asked_at >= TROUBLE_SHOWN_FOR:
        return ""
    return latest.trouble or ("It is being asked right now." if latest.is_open else "")


@contextmanager
def editing(account: Account, now: datetime) -> Iterator[dict[str, Question] | None]:
    """In a transaction. None if the backend has been changed or deleted since `account` was loaded."""
    if (stock := locked_stock(account, "questions")) is None:
        yield None
        return
    yield (questions := read_questions(stock.questions))
    newest_first = sorted(questions.items(), key=lambda pair: pair[1].asked_at, reverse=True)
    kept = {text: it for text, it in newest_first[:MAX_QUESTIONS] if now - it.asked_at < KEPT_FOR}
    stock.questions = _adapter().dump_python(kept, mode="json")
    stock.save(update_fields=["questions"])


@cache
def _adapter() -> TypeAdapter[dict[str, Question]]:
    return TypeAdapter(dict[str, Question])
