"""Asking a marketplace for what one run needs, and merging the answer into the account's offers."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from django.db import transaction

from backends.capabilities import Searches
from backends.deadlines import Deadline, start_calling
from backends.errors import BackendError, NoBalance, NotAllowed
from backends.market import Stall, Wish
from backends.models import Account, Stock
from backends.needs import Found, Need, merged
from backends.offers import Listing, without_balance
from backends.packing import pack, unpack
from backends.protocol import Backend
from backends.questions import MAX_QUESTIONS, Question, editing, read_questions
from dstackd.core.changes import atomic_changes
from dstackd.core.nudges import Task, send_nudges
from dstackd.core.text import storable

TIME_LIMIT = timedelta(minutes=1)  # In the background.
MAX_NEED_LENGTH = 8000
# All of an account's waiting runs together get one search in this time, which leaves room for plans.
REPEAT_EVERY = timedelta(minutes=3)
OUTLIVES_SURVEYS_FOR = timedelta(minutes=15)  # What a search has found, which a launch may be about to try.


def needs_at(backend: str, wishes: Iterable[Wish]) -> list[str]:
    """The text of each. Few enough that they do not push each other out."""
    texts = dict.fromkeys(Need.of(wish).text for wish in wishes if wish.allows_backend(backend))
    return [text for text in texts if len(text) <= MAX_NEED_LENGTH][: MAX_QUESTIONS // 2]


def start_search(account: Account, text: str) -> Future[Found]:
    def ask(backend: Backend[Any]) -> Found:
        assert isinstance(backend, Searches)
        return backend.search(Need.model_validate_json(text))

    return start_calling(account, ask)


def store_found(account: Account, text: str, found: Found, *, now: datetime) -> None:
    with atomic_changes() as changes, editing(account, now) as questions:
        if questions is None:
            return
        names = tuple({it.offer.instance_type: None for it in found.listings})
        questions[text] = Question(now, is_open=False, found=names)
        _edit_listings(account, lambda stored: merged(stored, Need.model_validate_json(text), found))
        changes.nudge(Task.PROCESS_DOMAIN, account.project_id)  # A run may wait even for "none".


def store_failure(
    account: Account, texts: Iterable[str], error: BackendError, *, is_open: bool, now: datetime
) -> None:
    """A worker asks what is left open. If the account itself is at fault, a survey marks all its offers."""
    with atomic_changes() as changes, editing(account, now) as questions:
        if questions is None:
            return
        for text in texts:
            earlier = questions.get(text, Question(now))
            questions[text] = replace(earlier, asked_at=now, is_open=is_open, trouble=storable(str(error)))
        if isinstance(error, NoBalance):  # At once, for the plan that has asked.
            _edit_listings(account, without_balance)
        if isinstance(error, NotAllowed | NoBalance):
            Stock.objects.filter(account=account, failures=0).update(due_at=now)
        changes.nudge(Task.REFRESH_BACKEND, account.id)


def _edit_listings(account: Account, edit: Callable[[Sequence[Listing]], list[Listing]]) -> None:
    """Call with the stock locked."""
    stocks = Stock.objects.filter(account=account)
    digest, data = stocks.values_list("digest", "packed_listings").get()
    if (packed := pack(edit(unpack(data)))).digest != digest:
        stocks.update(packed_listings=packed.data, digest=packed.digest, listing_count=packed.count)


def answer_open_questions(account: Account, *, now: datetime) -> None:
    """One by one. A failure stands for the rest, so that a provider that hangs holds one thread, once."""
    stocks = Stock.objects.filter(account=account, takes_searches=True)
    stored = stocks.values_list("questions", flat=True).first()
    texts = [text for text, question in read_questions(stored).items() if question.is_open]
    for position, text in enumerate(texts):
        try:
            found = Deadline(TIME_LIMIT).wait_for(start_search(account, text))
        except BackendError as error:
            store_failure(account, texts[position:], error, is_open=False, now=now)
            return
        store_found(account, text, found, now=now)


def keep_searching(stall: Stall, wishes: Iterable[Wish], *, now: datetime) -> bool:
    """For the queue: have a worker search again where the answer is old. Say whether one is on its way."""
    if stall.asked_at is None:
        return False
    texts = needs_at(stall.backend, wishes)
    long_ago = now - REPEAT_EVERY * len(texts)
    if old := [text for text in texts if stall.asked_at.get(text, long_ago) <= long_ago]:
        with transaction.atomic(), editing(Account.objects.get(id=stall.account_id), now) as questions:
            if questions is not None:
                questions.update({text: Question(now) for text in old})
        send_nudges([(Task.REFRESH_BACKEND, stall.account_id)])
    return bool(old) or any(text in stall.open_questions for text in texts)


def with_recent_finds(account: Account, sample: Sequence[Listing], *, now: datetime) -> list[Listing]:
    """For a survey that is about to replace the stored offers. It holds their lock from here on."""
    stocks = Stock.objects.filter(account=account).select_for_update()
    stored, data = stocks.values_list("questions", "packed_listings").get()
    recent = (it for it in read_questions(stored).values() if now - it.asked_at < OUTLIVES_SURVEYS_FOR)
    names = {name for it in recent for name in it.found} - {it.offer.instance_type for it in sample}
    availability = sample[0].availability  # It is that of the account.
    finds = (replace(it, availability=availability) for it in unpack(data) if it.offer.instance_type in names)
    return [*sample, *finds]
