from dataclasses import replace
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.market import Market, Shelf, Slot, Stall, Wish
from backends.matching import OfferFilter, offer_mismatch
from backends.offers import Availability, Feature, Listing, Offer, Traits
from backends.packing import pack, unpack
from backends.protocol import Reservation
from backends.resources import Range, ResourcesSpec
from tests.support.estate import hardware

MINE, THEIRS = UUID(int=1), UUID(int=2)


def listing(name, price, *, backend="aws", region="east", spot=False, gpus=0, **fields):
    offer = Offer(backend, region, name, hardware(disk_gb=0, gpus=gpus), price, spot)
    return Listing(offer, (f"{region}-a", f"{region}-b"), (100, 1000), **fields)


AWS = [
    listing("big", 9, gpus=8),
    listing("small", 1),
    listing("small", 0.3, spot=True),
    listing("small", 1.5, region="west"),
    listing("capped", 0.1, availability=Availability.NO_QUOTA),
    listing("block", 5, needs_reservation=True),
]
RESERVATIONS = {
    "ours": [Reservation("r", "east", "east-b", "block", has_room=True)],
    "full": [Reservation("r", "east", "east-b", "big", has_room=False)],
}
STALLS = [
    Stall(MINE, "aws", Shelf(AWS), RESERVATIONS),
    Stall(UUID(int=3), "gcp", Shelf([listing("n2", 1.2, backend="gcp", region="north")])),
]


def search(*filters, shortages=(), **fields):
    return Market(STALLS, shortages).search(Wish([OfferFilter(**each) for each in filters], **fields))


def prices(matches):
    return [match.offer.price for match in matches]


CASES = {
    "available first, then cheapest": ([], [0.3, 1, 1.2, 1.5, 9, 0.1]),
    "backends": ([{"backends": ["gcp"]}], [1.2]),
    "regions, in any case": ([{"regions": ["WEST"]}], [1.5]),
    "zones": ([{"availability_zones": ["north-b"]}], [1.2]),
    "instance types": ([{"instance_types": ["BIG"]}], [9]),
    "spot": ([{"spot": True}], [0.3]),
    "the price itself is allowed": ([{"max_price": 1}], [0.3, 1, 0.1]),
    "run and fleet both hold": (
        [{"max_price": 2, "spot": False}, {"max_price": 9, "regions": ["west"]}],
        [1.5],
    ),
    "run and fleet disagree": ([{"spot": True}, {"spot": False}], []),
    "a reservation": ([{"reservation": "ours"}], [5]),
    "a reservation in another zone": ([{"reservation": "ours", "availability_zones": ["east-a"]}], []),
    "two reservations": ([{"reservation": "ours"}, {"reservation": "full"}], []),
}


@pytest.mark.parametrize(("filters", "expected"), CASES.values(), ids=CASES.keys())
def test_filters(filters, expected):
    matches = search(*filters)
    assert (prices(matches), len(matches), matches.max_price) == (
        expected,
        len(expected),
        max(expected, default=None),
    )
    assert prices(reversed(matches)) == expected[::-1]


@pytest.mark.parametrize(
    ("sizes", "chosen"),
    [
        ([], 100),
        (["250.5.."], 251),
        (["200..", "300..400"], 300),
        (["10..20"], 100),
        (["200..", "..150"], None),
        (["2000"], None),
    ],
)
def test_the_disk_is_the_least_that_all_ask_for_and_the_provider_has(sizes, chosen):
    found = search({"backends": ["gcp"]}, disks=[Range[float].model_validate(size) for size in sizes])
    assert [match.hardware.disk_mib / 1024 for match in found] == ([chosen] if chosen else [])


def test_a_shortage_takes_out_a_zone_for_all_and_a_quota_the_region_for_one_account():
    small, wanted = AWS[1].offer, {"instance_types": ["small"], "regions": ["east"], "spot": False}

    def left(*shortages):
        (match,) = search(wanted, shortages=shortages)
        return match.zones if match.availability is Availability.AVAILABLE else match.availability

    assert left((None, Slot.of(small, "east-a"))) == ("east-b",)
    assert left((None, Slot.of(small, "east-a")), (None, Slot.of(small, "east-b"))) == "not_available"
    assert left((MINE, Slot.of(small, None))) == "no_quota"
    assert left((THEIRS, Slot.of(small, None))) == ("east-a", "east-b")


def test_an_offer_must_attach_one_volume_of_each_mount():
    plain, kinds = listing("same", 1), {1: ("old",), 2: ("new",), 3: ("old", "new"), 4: None}
    offers = [replace(plain.offer, price=price, disk_kinds=it) for price, it in kinds.items()]

    def found(*mounts, among=offers):
        shelf = Shelf(replace(plain, offer=offer) for offer in among)
        return Market([Stall(MINE, "gcp", shelf)]).search(Wish([], disk_kinds=mounts))

    assert prices(found(["old"])) == [1, 3, 4]
    assert prices(found(["old"], ["new"])) == [3, 4]
    assert prices(found(["old", "new"])) == prices(found([""])) == prices(found()) == [1, 2, 3, 4]
    assert found(["new"], among=offers[:1]).why_none.endswith("that can attach the volumes")


def test_each_reason_for_having_none_is_its_own():
    wishes = [
        {"regions": ["moon"]},
        {"instance_types": ["huge"]},
        {"max_price": 0.01},
        {"instance_types": ["capped"]},
        {"reservation": "full"},
        {"reservation": "unknown"},
        {"backends": ["gcp"], "regions": ["east"]},
    ]
    found = [search(wish) for wish in wishes]
    assert not any(list(matches.available()) for matches in found)
    assert len({matches.why_none.partition(";")[0] for matches in found}) == len(wishes)
    assert Market().search(Wish([])).why_none == "the project has no backend"


_NAMES, _REGIONS = st.sampled_from("abc"), st.sampled_from(["east", "west"])
_LISTINGS = st.builds(
    listing, _NAMES, st.integers(1, 5), region=_REGIONS, spot=st.booleans(), gpus=st.integers(0, 1)
)
_FILTERS = st.builds(
    OfferFilter,
    regions=st.none() | st.lists(_REGIONS),
    availability_zones=st.none() | st.lists(st.sampled_from(["east-a", "west-b"])),
    instance_types=st.none() | st.lists(_NAMES),
    spot=st.none() | st.booleans(),
    max_price=st.none() | st.integers(1, 5),
)


@given(st.lists(_LISTINGS, max_size=12), _FILTERS)
def test_the_index_finds_what_judging_each_offer_as_an_instance_would(listings, wanted):
    wish = Wish([wanted], why_not=lambda hardware: None if hardware.gpus else "has no GPU")
    found = Market([Stall(MINE, "aws", Shelf(listings))]).search(wish)
    expected = [
        (each, zone)
        for each in sorted(listings, key=lambda each: each.offer.price)
        for zone in each.zones
        if each.offer.hardware.gpus
        and not offer_mismatch(wanted, replace(each.offer, availability_zone=zone))
    ]
    assert [(match.listing, zone) for match in found for zone in match.zones] == expected


def rented(name, price, **traits):
    offer = Offer("vastai", "east", name, hardware(cpus=64, gpus=8), price, is_container=True)
    return Listing(offer, traits=Traits(**traits))


RENTED = [
    rented("shaky", 1, reliability=0.5, score=900),
    rented("plain", 2, reliability=0.95, score=100, lacks=(Feature.NODES, Feature.PRIVILEGED)),
    rented("best", 3, reliability=0.99, score=500, lacks=(Feature.NODES,)),
    rented("group", 4, group_sizes=(2, 4), lacks=(Feature.PRIVILEGED,)),
]
RENTING = {
    "by score, without the unreliable": ([], {}, [3, 2]),
    "by price": ([{"offer_order": "price"}], {}, [2, 3]),
    "any reliability": ([{"min_reliability": 0}], {}, [1, 3, 2]),
    "the stricter of run and fleet": ([{"min_reliability": 0}, {"min_reliability": 0.98}], {}, [3]),
    "a least score": ([{"min_score": 101}], {}, [3]),
    "a feature": ([], {"needs": [Feature.PRIVILEGED]}, [3]),
    "a group of that size": ([], {"needs": [Feature.NODES], "nodes": 4}, [4]),
    "no group of that size": ([], {"needs": [Feature.NODES], "nodes": 3}, []),
    "a fleet that keeps its machines": ([], {"why_no_containers": "a fleet cannot keep"}, []),
}


def search_rented(listings, options=(), **fields):
    filters = [OfferFilter(backend_options=[each]) for each in options]
    return Market([Stall(MINE, "vastai", Shelf(unpack(pack(listings).data)))]).search(Wish(filters, **fields))


@pytest.mark.parametrize(("options", "fields", "expected"), RENTING.values(), ids=RENTING.keys())
def test_rented_containers_are_matched_by_their_traits(options, fields, expected):
    matches = search_rented(RENTED, options, **fields)

    assert prices(matches) == expected
    assert matches.max_price == max(expected, default=None)


@pytest.mark.parametrize(
    ("disk_gb", "max_price", "expected"),
    [(10, None, [1.1, 1.5, 2.01]), (500, None, [1.5, 2.5, 6]), (500, 2.5, [1.5, 2.5])],
)
def test_the_disk_that_is_asked_for_counts_in_the_price_the_order_and_the_limit(disk_gb, max_price, expected):
    listings = [
        replace(rented(name, price), disk_range_gb=(8, 1000), disk_price=disk_price)
        for name, price, disk_price in [("dear disk", 1, 0.01), ("cheap disk", 2, 0.001)]
    ]
    stalls = [
        Stall(MINE, "vastai", Shelf(listings)),
        Stall(MINE, "runpod", Shelf([rented("disk included", 1.5)])),
    ]

    matches = Market(stalls).search(Wish([OfferFilter(max_price=max_price)], [Range[float](min=disk_gb)]))

    assert [match.offer.price for match in matches] == expected
    assert matches.max_price == expected[-1]


def test_a_missing_feature_and_an_empty_account_are_named():
    assert "can give `privileged`" in search_rented(RENTED[1:2], needs=[Feature.PRIVILEGED]).why_none
    broke = replace(RENTED[1], availability=Availability.NO_BALANCE)
    assert "has no balance" in search_rented([broke]).why_none


@pytest.mark.parametrize("group_price", [1, 9])
def test_the_cause_is_that_of_a_group_for_several_nodes_and_of_a_single_machine_for_one(group_price):
    single = rented("single", 5, lacks=(Feature.NODES, Feature.VOLUMES))
    group = rented("group", group_price, group_sizes=(2, 4), lacks=(Feature.SEVERAL_VOLUMES,))

    def why_none(nodes, *needs):
        return search_rented([single, group], nodes=nodes, needs=needs).why_none

    assert why_none(9, Feature.NODES).endswith("comes in a group of 9 `nodes`, only of 2, 4")
    assert why_none(2, Feature.NODES, Feature.SEVERAL_VOLUMES).endswith(Feature.SEVERAL_VOLUMES)
    assert why_none(1, Feature.VOLUMES).endswith(Feature.VOLUMES)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({}, (2, 8, 0)),
        ({"cpu": "4..", "memory": "20GB..", "gpu": "H100:2..4"}, (4, 20, 2)),
        ({"gpu": {"total_memory": "200GB.."}}, (2, 8, 3)),
        ({"cpu": 100, "gpu": 16}, (64, 8, 8)),
    ],
)
def test_a_divisible_listing_gives_the_least_that_is_asked_for_and_no_more_than_it_has(wanted, expected):
    (match,) = search_rented(
        [rented("node", 0, is_divisible=True)], resources=[ResourcesSpec.model_validate(wanted)]
    )

    assert (match.hardware.cpus, match.hardware.memory_mib / 1024, len(match.hardware.gpus)) == expected
