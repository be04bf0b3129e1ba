"""What an account's provider has said about the reservations that runs and fleets have named."""

from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from backends.calls import backend_of
from backends.capabilities import Reservations
from backends.deadlines import Deadline, start_calling
from backends.errors import BackendError
from backends.models import Account, Stock
from backends.protocol import Backend, Reservation
from dstackd.core.changes import atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.text import storable

FRESH_FOR = timedelta(seconds=30)
MAX_NAMES = 32  # For each account.
# A name that gave nothing is still asked about for this long: a capacity block may be about to begin.
UNFOUND_KEPT_FOR = timedelta(days=1)
UNFOUND_TROUBLE_SHOWN_FOR = timedelta(minutes=2)

Answer = tuple[Reservation, ...] | BackendError


@dataclass(frozen=True)
class Inquiry:
    asked_at: datetime  # By a user. Surveys leave it.
    found: tuple[Reservation, ...] = ()
    trouble: str = ""

    def shows_trouble(self, now: datetime) -> bool:
        return bool(self.trouble) and (bool(self.found) or now - self.asked_at < UNFOUND_TROUBLE_SHOWN_FOR)


def read_inquiries(stored: Mapping[str, Any] | None) -> dict[str, Inquiry]:
    return _adapter().validate_python(stored) if stored else {}


def has_reservations(account: Account) -> bool:
    try:
        return isinstance(backend_of(account), Reservations)
    except BackendError:  # Its survey says why.
        return False


def start_inquiry(account: Account, name: str) -> Future[tuple[Reservation, ...]]:
    def ask(backend: Backend[Any]) -> tuple[Reservation, ...]:
        assert isinstance(backend, Reservations)
        return tuple(backend.find_reservations(name))

    return start_calling(account, ask)


def await_answer(inquiry: Future[tuple[Reservation, ...]], deadline: Deadline) -> Answer:
    try:
        return deadline.wait_for(inquiry)
    except BackendError as error:
        return error


def store_answers(
    account: Account, answers: Mapping[str, Answer], *, now: datetime, asked: Collection[str] = ()
) -> None:
    """`asked` are the names that a user has just given. A failure keeps what was found before."""
    with atomic_changes() as changes:
        stock = locked_stock(account, "inquiries")
        if stock is None:
            return
        before = read_inquiries(stock.inquiries)
        after = before | {name: replace(before.get(name, Inquiry(now)), asked_at=now) for name in asked}
        for name in answers.keys() & after.keys():
            answer = answers[name]
            if isinstance(answer, BackendError):
                after[name] = replace(after[name], trouble=storable(str(answer)))
            else:
                after[name] = replace(after[name], found=answer, trouble="")
        stock.inquiries = _adapter().dump_python(_bounded(after, now), mode="json")
        stock.save(update_fields=["inquiries"])
        if _found(after) != _found(before):
            changes.nudge(Task.PROCESS_DOMAIN, account.project_id)


def locked_stock(account: Account, column: str) -> Stock | None:
    """None if the backend has been changed or deleted since it was asked."""
    same = Stock.objects.filter(account=account, account__encrypted_config=account.encrypted_config)
    return same.select_for_update(of=["self"]).only(column).first()


def _bounded(inquiries: Mapping[str, Inquiry], now: datetime) -> dict[str, Inquiry]:
    """The name that was just asked for stays, then those that were found, so that typos push none out."""
    live = [(name, it) for name, it in inquiries.items() if it.found or now - it.asked_at < UNFOUND_KEPT_FOR]
    live.sort(key=lambda pair: (pair[1].asked_at == now, bool(pair[1].found), pair[1].asked_at), reverse=True)
    return dict(live[:MAX_NAMES])


def _found(inquiries: Mapping[str, Inquiry]) -> dict[str, tuple[Reservation, ...]]:
    return {name: inquiry.found for name, inquiry in inquiries.items() if inquiry.found}


@cache
def _adapter() -> TypeAdapter[dict[str, Inquiry]]:
    return TypeAdapter(dict[str, Inquiry])
