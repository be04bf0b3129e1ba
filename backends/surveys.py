"""Asking a provider what an account can launch, and storing it. A failure never reads as "no offers"."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID

from django.db.models import Q, QuerySet

from backends import inquiries, searches
from backends.calls import backend_of
from backends.catalogue import WAY_OUT, BrokenCatalogue, PriceList
from backends.catalogue_copies import Prices, load_prices
from backends.deadlines import Deadline, start_calling
from backends.errors import BackendError, NoBalance, NotAllowed, Throttled
from backends.matching import is_among
from backends.models import Account, Stock
from backends.offers import Listing, without_balance
from backends.packing import Packed, pack, unpack
from backends.protocol import Backend, Survey
from backends.stock import load_stalls
from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from dstackd.core.text import storable

SURVEY_EVERY = Backend.SURVEY_EVERY
FIRST_RETRY_AFTER = timedelta(seconds=15)  # It doubles with each failure, up to `SURVEY_EVERY`.
TIME_LIMIT = timedelta(minutes=3)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    listings: Packed
    trouble: str = ""
    was_answered: bool = False
    is_whole: bool = False
    retry_after: timedelta = timedelta()
    good_for: timedelta = SURVEY_EVERY


@prepared
def due_account_ids(now: datetime) -> QuerySet[Account, UUID]:
    return Account.objects.existing().filter(_is_due(now)).values_list("id", flat=True)


def reconcile_stock(account_id: UUID, *, now: datetime) -> None:
    """Survey the account if that is due, and make the searches that are open."""
    accounts = Account.objects.existing().filter(id=account_id)
    if (account := accounts.filter(_is_due(now) | Q(stock__takes_searches=True)).first()) is None:
        return
    searches.answer_open_questions(account, now=now)  # First, as runs wait for them.
    if accounts.filter(_is_due(now)).exists():
        survey_account(account, now=now)


def survey_account(account: Account, *, now: datetime) -> None:
    outcome = take_survey(account, TIME_LIMIT, now=now)
    if conclude_survey(account, outcome, now=now) and outcome.was_answered:
        _refresh_reservations(account, now)


def conclude_survey(account: Account, outcome: Outcome, *, now: datetime) -> bool:
    """Store it, unless the account has been changed meanwhile. Whoever did so has made their own."""
    with atomic_changes() as changes:
        same = Account.objects.existing().filter(id=account.id, encrypted_config=account.encrypted_config)
        if not same.select_for_update(no_key=True).values_list("id"):
            return False
        store_survey(changes, account, outcome, now=now)
    load_stalls(account.project_id)  # Builds the shelf, so that no plan waits for that.
    return True


def take_survey(account: Account, within: timedelta, *, now: datetime, is_new: bool = False) -> Outcome:
    """Ask, and store no offers. `is_new`: the earlier listings are not of this provider account."""
    deadline = Deadline(within)
    try:
        backend = backend_of(account)
        prices = load_prices(account.name, deadline, now=now) if backend.IN_CATALOGUE else Prices(PriceList())
        survey = deadline.wait_for(start_calling(account, lambda provider: provider.survey(prices.rows)))
    except NotAllowed as error:
        return Outcome(Packed(), f"Its offers are hidden, since its credentials were refused. {error}")
    except (BackendError, BrokenCatalogue) as error:
        return _failure(error, [] if is_new else _stored_listings(account))
    return outcome_of(account, survey, prices.trouble, is_new=is_new)


def outcome_of(account: Account, survey: Survey, price_trouble: str, *, is_new: bool = False) -> Outcome:
    listings, troubles = list(survey.listings), [price_trouble]
    if survey.unseen:
        listings = [it for it in listings if it.offer.region not in survey.unseen]
        earlier = [] if is_new else _stored_listings(account)
        listings += [it for it in earlier if it.offer.region in survey.unseen]
        region = min(survey.unseen)
        troubles.append(
            f"Its offers in {', '.join(sorted(survey.unseen))} may be old or missing. {survey.unseen[region]}"
        )
    trouble = " ".join(filter(None, troubles))
    good_for = max(backend_of(account).SURVEY_EVERY, survey.good_for)
    return Outcome(pack(listings), trouble, was_answered=True, is_whole=not survey.unseen, good_for=good_for)


def store_survey(changes: Changes, account: Account, outcome: Outcome, *, now: datetime) -> None:
    """Call with the account's row locked."""
    stocks = Stock.objects.defer("packed_listings", "inquiries", "questions")
    stock, _ = stocks.get_or_create(account_id=account.id)
    failures = 0 if outcome.is_whole else stock.failures + 1
    pause = outcome.good_for
    if failures:
        pause = min(FIRST_RETRY_AFTER * 2 ** min(failures - 1, 10), SURVEY_EVERY, pause)
    fields = {
        "trouble": storable(outcome.trouble),
        "failures": failures,
        "surveyed_at": now if outcome.was_answered else stock.surveyed_at,
        "due_at": now + max(pause, outcome.retry_after),
    }
    packed = outcome.listings
    if not stock.takes_searches:
        fields["questions"] = {}  # This is the answer.
    elif packed.count:
        packed = pack(searches.with_recent_finds(account, unpack(packed.data), now=now))
    if packed.digest != stock.digest:
        fields |= {"packed_listings": packed.data, "digest": packed.digest, "listing_count": packed.count}
        changes.nudge(Task.PROCESS_DOMAIN, account.project_id)
    if bool(outcome.trouble) != bool(stock.trouble):
        changes.record(
            f"Backend has trouble: {outcome.trouble}" if outcome.trouble else "Backend recovered", account
        )
    if outcome.trouble and fields["trouble"] != stock.trouble:
        logger.warning(
            "The survey of backend %s of project %s (%s) has trouble: %s",
            account.name,
            account.project.name,
            account.id,
            fields["trouble"],
        )
    stocks.filter(account_id=account.id).update(**fields)


def _is_due(now: datetime) -> Q:
    return Q(stock=None) | Q(stock__due_at__lte=now)


def _failure(error: Exception, listings: Sequence[Listing]) -> Outcome:
    state = "Its offers may be old" if listings else "Its offers are not known yet"
    if isinstance(error, NoBalance):
        listings = without_balance(listings)
    if isinstance(error, Throttled):
        trouble = f"{state}, since it is being throttled. {error}"
        return Outcome(pack(listings), trouble, retry_after=error.retry_after)
    if isinstance(error, BrokenCatalogue):
        return Outcome(pack(listings), f"{state}, since the price catalogue {error}. {WAY_OUT}")
    return Outcome(pack(listings), f"{state}. {error}")


def _stored_listings(account: Account) -> list[Listing]:
    """Those in the regions that it has now."""
    data = Stock.objects.filter(account_id=account.id).values_list("packed_listings", flat=True).first()
    regions = account.config.get("regions")
    return [it for it in unpack(data or b"") if regions is None or is_among(it.offer.region, regions)]


def _refresh_reservations(account: Account, now: datetime) -> None:
    names = Stock.objects.filter(account=account).values_list("inquiries", flat=True).first()
    if names and inquiries.has_reservations(account):
        deadline, answers = Deadline(TIME_LIMIT), {}
        for name in names:  # One by one, so that launches are not short of callers.
            answers[name] = inquiries.await_answer(inquiries.start_inquiry(account, name), deadline)
            if deadline.has_passed:
                break
        inquiries.store_answers(account, answers, now=now)
