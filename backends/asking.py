"""What a plan or an apply asks of providers, all side by side. Whoever wants offers then reads the stock."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from uuid import UUID

from django.utils import timezone

from backends import inquiries, searches
from backends.catalogue_copies import stored_prices
from backends.deadlines import Deadline, start_calling
from backends.errors import BackendError, Throttled, Unsure
from backends.market import Wish
from backends.models import Account, Stock
from backends.questions import SURVEY, Question, editing, read_questions
from backends.surveys import conclude_survey, outcome_of
from dstackd.core.changes import atomic_changes
from dstackd.core.errors import Refused
from dstackd.core.models import Project
from dstackd.core.nudges import Task, send_nudges

TIME_LIMIT = timedelta(seconds=2)
MAX_RESERVATION_NAME = 300
MAX_OPEN = 4  # Questions to one account that plans wait for. A worker asks any more.

Call = Callable[[Deadline], None]  # One that is under way. It waits for its answer, and stores it.


def ask_backends(project: Project, wishes: Callable[[], Sequence[Wish]], reservation: str | None) -> None:
    """Call it outside any transaction. `wishes` is called only if the project has a live backend."""
    if reservation and len(reservation) > MAX_RESERVATION_NAME:
        raise Refused(f"The name in `reservation` is over the limit of {MAX_RESERVATION_NAME} characters.")
    now = timezone.now()
    calls = _ask_for_reservation(project.id, reservation, now) if reservation else []
    deadline = Deadline(TIME_LIMIT)  # Only now, as that may have had to load the SDKs of all backends.
    if project.live_backends:
        calls += _ask_for_offers(project, wishes(), now)
    for call in calls:
        call(deadline)


def _stocks(project_id: UUID, **filters: object) -> list[Stock]:
    stocks = Stock.objects.filter(account__project_id=project_id, account__deleted_at=None, **filters)
    return list(stocks.select_related("account").defer("packed_listings"))


def _ask_for_offers(project: Project, wishes: Sequence[Wish], now: datetime) -> Iterator[Call]:
    names = [name for name in project.live_backends if any(wish.allows_backend(name) for wish in wishes)]
    for stock in _stocks(project.id, account__name__in=names):
        for text in _claim(stock, _questions_for(stock, wishes, now), now):
            try:
                yield _start_search(stock.account, text, now) if text else _start_survey(stock, now)
            except BackendError as error:  # The backend cannot be loaded.
                searches.store_failure(stock.account, [text], error, is_open=False, now=now)


def _questions_for(stock: Stock, wishes: Sequence[Wish], now: datetime) -> list[str]:
    if stock.takes_searches:
        return searches.needs_at(stock.account.name, wishes)
    is_fresh = stock.surveyed_at is not None and now - stock.surveyed_at < inquiries.FRESH_FOR
    # One whose surveys fail is named already, and workers keep trying it.
    return [] if is_fresh or stock.failures else [SURVEY]


def _claim(stock: Stock, texts: Sequence[str], now: datetime) -> list[str]:
    """Those that the caller is to ask. Others leave them alone, and do not wait for them."""

    def unasked(questions: dict[str, Question]) -> list[str]:
        return [text for text in texts if text not in questions or not questions[text].is_fresh(now)]

    if not unasked(read_questions(stock.questions)):
        return []
    with atomic_changes() as changes, editing(stock.account, now) as questions:
        if questions is None:
            return []
        fresh, new = [it for it in questions.values() if it.is_fresh(now)], unasked(questions)
        trouble = max((it.trouble for it in fresh), default="")
        room = 0 if trouble else max(MAX_OPEN - sum(it.is_open for it in fresh), 0)
        questions.update({text: Question(now, trouble=trouble) for text in new})
        if new[room:]:
            changes.nudge(Task.REFRESH_BACKEND, stock.account_id)
        return new[:room]


def _start_search(account: Account, text: str, now: datetime) -> Call:
    answer = searches.start_search(account, text)

    def finish(deadline: Deadline) -> None:
        try:
            searches.store_found(account, text, deadline.wait_for(answer), now=now)
        except BackendError as error:
            searches.store_failure(account, [text], error, is_open=isinstance(error, Unsure), now=now)

    return finish


def _start_survey(stock: Stock, now: datetime) -> Call:
    """It does not put off a worker's, since only that one renews the price catalogue."""
    account = stock.account
    prices = stored_prices(account.name)
    answer = start_calling(account, lambda backend: backend.survey(prices.rows))

    def finish(deadline: Deadline) -> None:
        try:
            survey = deadline.wait_for(answer)
        except BackendError as error:
            searches.store_failure(account, [SURVEY], error, is_open=True, now=now)
            _survey_soon(account, now)
        else:
            outcome = outcome_of(account, survey, prices.trouble)
            conclude_survey(account, replace(outcome, good_for=stock.due_at - now), now=now)

    return finish


def _ask_for_reservation(project_id: UUID, name: str, now: datetime) -> list[Call]:
    def is_to_ask(stock: Stock) -> bool:
        earlier = inquiries.read_inquiries(stock.inquiries).get(name)
        is_fresh = earlier is not None and now - earlier.asked_at < inquiries.FRESH_FOR
        return not is_fresh and inquiries.has_reservations(stock.account)

    return [_start_inquiry(stock.account, name, now) for stock in _stocks(project_id) if is_to_ask(stock)]


def _start_inquiry(account: Account, name: str, now: datetime) -> Call:
    inquiry = inquiries.start_inquiry(account, name)

    def finish(deadline: Deadline) -> None:
        answer = inquiries.await_answer(inquiry, deadline)
        inquiries.store_answers(account, {name: answer}, now=now, asked=[name])
        if isinstance(answer, Unsure | Throttled):
            _survey_soon(account, now)

    return finish


def _survey_soon(account: Account, now: datetime) -> None:
    """It asks again, and has time to wait."""
    Stock.objects.filter(account=account, failures=0).update(due_at=now)
    send_nudges([(Task.REFRESH_BACKEND, account.id)])
