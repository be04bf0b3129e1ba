from dataclasses import replace
from datetime import UTC, datetime, timedelta
from uuid import UUID

import pytest

from backends.offers import Hardware, Offer
from backends.protocol import Inventory, Resource, ResourceKind
from backends.types import BackendType
from fleets.decisions.audit import (
    Books,
    Entry,
    Key,
    OrphanStatus,
    Sight,
    Verdict,
    decide_audit,
    decide_missing_volumes,
    decide_price,
    decide_removal_time,
)

OURS, THEIRS, TOKEN, OTHER_TOKEN = (UUID(int=number) for number in range(1, 5))

MACHINE = Resource(ResourceKind.MACHINE, "m-1", "east", "east-a", TOKEN, instance_type="small")
TWIN = replace(MACHINE, id="m-2")
STOPPED = replace(MACHINE, is_stopped=True)
UNTAGGED = replace(MACHINE, token=None)
ELSEWHERE = replace(MACHINE, zone="east-b")
ADDRESS = Resource(ResourceKind.ADDRESS, "a-1", "east", None, TOKEN, price=0.005)
DISK = Resource(ResourceKind.VOLUME, "d-1", "east", "east-a", TOKEN)
LAUNCH = Entry(TOKEN, OURS, "east", "m-1")
UNANSWERED = replace(LAUNCH, resource_id="")
VOLUME = Entry(TOKEN, OURS, "east", "d-1")
NOTHING = Verdict()


def sight(*resources, launches=(), volumes=(), before=None, unseen=(), regions=None, peers=()):
    books = Books(launches, volumes)
    inventory = Inventory(resources, dict.fromkeys(unseen, "It is down."))
    return Sight(OURS, regions, before or books, inventory, books, peers)


def orphans(*resources):
    return Verdict(orphans=resources)


CASES = {
    "no launch has its token": (sight(MACHINE, ADDRESS, DISK), orphans(MACHINE, ADDRESS, DISK)),
    "an open launch owns machine and address": (sight(MACHINE, ADDRESS, launches=[LAUNCH]), NOTHING),
    "so does another project's": (sight(MACHINE, launches=[replace(LAUNCH, account_id=THEIRS)]), NOTHING),
    "a launch without an answer owns them all": (sight(MACHINE, TWIN, launches=[UNANSWERED]), NOTHING),
    "a second machine is an orphan": (sight(MACHINE, TWIN, launches=[LAUNCH]), orphans(TWIN)),
    "a machine that lost its token is known by id": (sight(UNTAGGED, launches=[LAUNCH]), NOTHING),
    "no token is no launch's token": (sight(UNTAGGED, launches=[UNANSWERED]), orphans(UNTAGGED)),
    "launched during the listing": (sight(MACHINE, launches=[LAUNCH], before=Books()), NOTHING),
    "terminated during the listing": (sight(MACHINE, before=Books([LAUNCH])), NOTHING),
    "a launch owns no volume": (sight(DISK, launches=[UNANSWERED]), orphans(DISK)),
    "a volume owns no machine": (sight(MACHINE, DISK, volumes=[VOLUME]), orphans(MACHINE)),
    "a volume without an answer": (sight(DISK, volumes=[replace(VOLUME, resource_id="")]), NOTHING),
    "a volume registered again": (sight(DISK, volumes=[replace(VOLUME, token=OTHER_TOKEN)]), NOTHING),
    "a partial list still shows orphans": (sight(MACHINE, unseen=["east"]), orphans(MACHINE)),
    "a missing machine": (sight(ADDRESS, launches=[LAUNCH]), Verdict(doubted_launches=(LAUNCH,))),
    "a stopped machine": (sight(STOPPED, launches=[LAUNCH]), Verdict(doubted_launches=(LAUNCH,))),
    "missing where nothing was seen": (sight(launches=[LAUNCH], volumes=[VOLUME], unseen=["east"]), NOTHING),
    "missing outside the regions": (sight(launches=[LAUNCH], regions=["west"]), NOTHING),
    "missing in another account": (sight(launches=[replace(LAUNCH, account_id=THEIRS)]), NOTHING),
    "missing before the answer": (sight(launches=[UNANSWERED]), NOTHING),
    "answered during the listing": (sight(launches=[LAUNCH], before=Books([UNANSWERED])), NOTHING),
    "missing as it was terminated": (sight(before=Books([LAUNCH])), NOTHING),
    "a missing volume": (sight(volumes=[VOLUME]), Verdict(unlisted_volumes=(VOLUME,))),
    "a volume that is being deleted": (sight(volumes=[replace(VOLUME, is_expected=False)]), NOTHING),
}
GONE = Verdict(gone={Key.of(MACHINE)})
KNOWN_CASES = {
    "still there": (sight(MACHINE), orphans(MACHINE)),
    "gone": (sight(unseen=["west"], regions=["EAST", "west"]), GONE),
    "its region did not answer": (sight(unseen=["east"]), NOTHING),
    "its region is another account's": (sight(regions=["west"], peers=[["east"]]), NOTHING),
    "its region is nobody's": (sight(regions=["west"], peers=[["north"]]), Verdict(unwatched=GONE.gone)),
    "listed though its region is nobody's": (sight(MACHINE, regions=["west"]), orphans(MACHINE)),
    "a region of nobody's did not answer": (sight(regions=["west"], unseen=["east"]), NOTHING),
    "a namesake in another zone": (sight(ELSEWHERE), replace(GONE, orphans=(ELSEWHERE,))),
    "it has an owner again": (sight(MACHINE, launches=[LAUNCH]), Verdict(owned={Key.of(MACHINE)})),
}


@pytest.mark.parametrize(("seen", "expected"), CASES.values(), ids=CASES.keys())
def test_the_cloud_and_the_books_are_compared_both_ways(seen, expected):
    assert decide_audit(seen, known=()) == expected


@pytest.mark.parametrize(("seen", "expected"), KNOWN_CASES.values(), ids=KNOWN_CASES.keys())
def test_a_known_orphan_ends_only_on_evidence(seen, expected):
    assert decide_audit(seen, known={Key.of(MACHINE)}) == expected


@pytest.mark.parametrize(
    ("unseen", "presence", "if_it_was_missing", "if_it_was_not"),
    [
        ([], {TOKEN: False}, True, True),
        ([], {TOKEN: True}, False, False),
        ([], {}, False, False),
        ([], {TOKEN: None}, True, False),
        (["east"], {}, True, False),
    ],
)
def test_a_volume_is_missing_on_its_providers_word(unseen, presence, if_it_was_missing, if_it_was_not):
    seen = sight(volumes=[VOLUME], unseen=unseen)

    assert (TOKEN in decide_missing_volumes(seen, presence, {TOKEN})) == if_it_was_missing
    assert (TOKEN in decide_missing_volumes(seen, presence, set())) == if_it_was_not


def offer(price, region="east", instance_type="small", *, spot=False):
    return Offer(BackendType.AWS, region, instance_type, Hardware(2, 8192, 0), price, spot)


PRICES = {
    "the provider's own": (ADDRESS, offer(1), 0.005),
    "an unpriced disk": (DISK, offer(1), None),
    "its launch's": (MACHINE, offer(1), 1),
    "the offer of its type and region": (MACHINE, None, 5),
    "resized since its launch": (MACHINE, offer(1, instance_type="big"), 5),
    "spot": (replace(MACHINE, spot=True), None, 2),
    "stopped": (STOPPED, offer(1), 0),
    "not on offer": (replace(MACHINE, instance_type="rare"), None, None),
}


@pytest.mark.parametrize(("resource", "launched", "expected"), PRICES.values(), ids=PRICES.keys())
def test_an_orphan_is_priced_by_the_best_source(resource, launched, expected):
    offers = [offer(2, spot=True), offer(3, "west"), offer(4, instance_type="big"), offer(5)]

    assert decide_price(resource, launched, offers) == expected


@pytest.mark.parametrize(
    ("kind", "status", "hours"),
    [
        ("machine", "found", 1),
        ("address", "found", 1),
        ("machine", "removing", 0),
        ("machine", "kept", None),
        ("volume", "found", None),
        ("volume", "removing", None),
    ],
)
def test_only_unkept_machines_and_addresses_are_ever_removed(kind, status, hours):
    found_at, hour = datetime(2026, 1, 1, tzinfo=UTC), timedelta(hours=1)

    at = decide_removal_time(ResourceKind(kind), OrphanStatus(status), found_at, grace=hour)

    assert at == (None if hours is None else found_at + hours * hour)
