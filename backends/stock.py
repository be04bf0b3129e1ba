"""The offers of each account, as last surveyed and searched."""

import threading
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from django.db.models import QuerySet
from django.utils import timezone

from backends import inquiries
from backends.market import Shelf, Stall
from backends.models import Account, Stock
from backends.packing import unpack
from backends.questions import read_questions, trouble_of
from backends.types import BackendType
from dstackd.core.prepared import prepared
from dstackd.core.text import without_markup

SHELVES_KEPT_FOR = timedelta(days=1)  # Those of a project that nobody asks about any more.


@prepared
def _stall_rows(project_id: UUID) -> QuerySet[Account, Any]:
    accounts = Account.objects.existing().filter(project_id=project_id).order_by("name")
    columns = (f"stock__{it}" for it in ("digest", "trouble", "takes_searches", "inquiries", "questions"))
    return accounts.values_list("id", "name", *columns)


def load_stalls(project_id: UUID) -> list[Stall]:
    """One small query, unless a survey has found other offers. It calls no provider and imports no SDK."""
    now, stalls = timezone.now(), []
    for account_id, name, digest, trouble, takes_searches, *stored in _stall_rows(project_id):
        asked, questions = inquiries.read_inquiries(stored[0]), read_questions(stored[1])
        if not trouble and (unanswered := trouble_of(questions, now)):
            trouble = f"Its offers may be old or missing. {unanswered}"
        troubles = ["It has not been surveyed yet." if trouble is None else trouble] + [
            f"The reservation '{reservation}' could not be looked up. {inquiry.trouble}"
            for reservation, inquiry in asked.items()
            if inquiry.shows_trouble(now)
        ]
        stalls.append(
            Stall(
                account_id,
                BackendType(name),
                _shelves.get(account_id, digest or ""),
                {reservation: inquiry.found for reservation, inquiry in asked.items() if inquiry.found},
                without_markup(" ".join(filter(None, troubles))),
                {text: it.asked_at for text, it in questions.items()} if takes_searches else None,
                [text for text, it in questions.items() if it.is_open],
            )
        )
    _shelves.hold(project_id, [stall.shelf for stall in stalls], now)
    return stalls


class _Shelves:
    """A shelf lives while a project has it. Accounts with the same offers share one."""

    def __init__(self) -> None:
        self._by_digest: WeakValueDictionary[str, Shelf] = WeakValueDictionary()
        self._held: dict[UUID, tuple[datetime, Sequence[Shelf]]] = {}  # The longest unused first.
        self._building = threading.Lock()
        self._holding = threading.Lock()
        self._empty = self._by_digest[""] = Shelf([])

    def get(self, account_id: UUID, digest: str) -> Shelf:
        if shelf := self._by_digest.get(digest):
            return shelf
        # Read before the lock is taken, so that its holder never waits for the database.
        stored = Stock.objects.filter(account_id=account_id).values_list("digest", "packed_listings").first()
        digest, data = stored or ("", b"")
        with self._building:
            return self._by_digest.get(digest) or self._by_digest.setdefault(digest, Shelf(unpack(data)))

    def hold(self, project_id: UUID, shelves: Sequence[Shelf], now: datetime) -> None:
        with self._holding:
            self._held.pop(project_id, None)
            self._held[project_id] = (now, shelves)
            while now - self._held[oldest := next(iter(self._held))][0] > SHELVES_KEPT_FOR:
                del self._held[oldest]


_shelves = _Shelves()
