"""`dstack offer --group-by`."""

import pytest

from backends.models import Account, Stock
from backends.offers import Availability, Gpu, Hardware, Listing, Offer
from backends.packing import pack
from tests.support.api import task

ANYTHING = {"cpu": "1..", "memory": "1GB..", "disk": "1GB.."}


def listing(backend, region, price, gpus="", count=0, cpus=8, spot=False, **fields):
    hardware = Hardware(cpus, cpus * 4096, 0, (Gpu("nvidia", gpus, 81920),) * count, "x86")
    offer = Offer(backend, region, f"{gpus}-{count}-{cpus}", hardware, price, spot)
    return Listing(offer, disk_range_gb=(10, 1000), **fields)


LISTINGS = [
    listing("aws", "east", 4, "H100", 1),
    listing("aws", "east", 24, "H100", 8),
    listing("aws", "west", 16, "H100", 8, spot=True),
    listing("aws", "south", 0.5, "A100", 1, availability=Availability.NO_QUOTA),
    listing("aws", "east", 0.1, cpus=2),
    listing("aws", "west", 0.4, cpus=8),
    listing("gcp", "north", 5, "H100", 1),
    listing("gcp", "north", 2.5, "B200", 1),
]


@pytest.fixture
def groups(api, project):
    for kind in ("aws", "gcp"):
        packed = pack(it for it in LISTINGS if it.offer.backend == kind)
        account = Account.objects.create(project=project, name=kind)
        Stock.objects.create(account=account, packed_listings=packed.data, digest=packed.digest)

    def ask(*group_by, gpu="0..", reverse=False, **fields):
        spec = task(image="scratch", spot_policy="auto", resources=ANYTHING | {"gpu": gpu}, **fields)
        return api.post("gpus/list", {"run_spec": spec, "group_by": group_by, "reverse": reverse})

    return ask


def brief(rows):
    return [
        (row["name"], row.get("backend"), row.get("region"), *row["count"].values(), *row["price"].values())
        for row in rows
    ]


def test_offers_are_summed_up_by_gpu_with_the_available_and_cheap_first(groups):
    rows = groups()["gpus"]

    assert [row["name"] for row in rows] == ["H100", "B200", "A100"]
    assert rows[0] == {
        "name": "H100",
        "vendor": "nvidia",
        "memory_mib": 81920,
        "availability": ["available"],
        "spot": ["on-demand", "spot"],
        "count": {"min": 1, "max": 8},
        "price": {"min": 2, "max": 5},
        "offer_price": {"min": 4, "max": 24},
        "backends": ["aws", "gcp"],
    }
    assert rows[2]["availability"] == ["no_quota"]
    assert [row["offer_price"]["min"] for row in groups("count", reverse=True)["gpus"]] == [16, 4, 2.5, 0.5]


GROUPINGS = {
    ("count",): [(None, None, 8, 8, 2, 3), (None, None, 1, 1, 4, 5)],
    ("backend",): [("aws", None, 1, 8, 2, 4), ("gcp", None, 1, 1, 5, 5)],
    ("backend", "count"): [("aws", None, 8, 8, 2, 3), ("aws", None, 1, 1, 4, 4), ("gcp", None, 1, 1, 5, 5)],
    ("backend", "region"): [
        ("aws", "west", 8, 8, 2, 2),
        ("aws", "east", 1, 8, 3, 4),
        ("gcp", "north", 1, 1, 5, 5),
    ],
    ("backend", "region", "count"): [
        ("aws", "west", 8, 8, 2, 2),
        ("aws", "east", 8, 8, 3, 3),
        ("aws", "east", 1, 1, 4, 4),
        ("gcp", "north", 1, 1, 5, 5),
    ],
}


def test_each_grouping_splits_the_rows(api, groups):
    for group_by, expected in GROUPINGS.items():
        assert brief(groups(*group_by, gpu="H100:1..")["gpus"]) == [("H100", *it) for it in expected]
    assert groups("backend", gpu="H100:1..")["gpus"][0]["regions"] == ["east", "west"]
    assert "needs 'backend'" in api.refused("gpus/list", {"run_spec": task(), "group_by": ["region"]}).message


def test_existing_instances_count_too(groups, estate):
    estate.add_host(gpus=2)

    first = groups("backend", gpu="H100:1..")["gpus"][0]

    assert (brief([first]), first["availability"]) == ([("H100", "remote", None, 2, 2, 0, 0)], ["idle"])


def test_machines_without_gpus_are_summed_up_by_their_cpus(groups):
    answer = groups(gpu=0)

    [row] = answer["cpus"]
    assert (answer["gpus"], row["cpu_arch"], row["backends"]) == ([], ["x86"], ["aws"])
    assert [tuple(row[name].values()) for name in ("count", "memory_mib", "price")] == [
        (2, 8),
        (8192, 32768),
        (0.1, 0.4),
    ]
    assert [row["count"]["max"] for row in groups("count", gpu=0, reverse=True)["cpus"]] == [8, 2]


def test_an_older_client_gets_no_field_that_it_would_fail_on(api, groups):
    def ask(gpu):
        body = {"run_spec": task(resources={"gpu": gpu})}
        return api.post("gpus/list", body, headers={"X-API-VERSION": "0.20.7"})

    answer = ask("B200")

    assert (list(answer), ask(0)) == (["gpus"], {"gpus": []})
    assert answer["gpus"][0].keys() == groups()["gpus"][0].keys() - {"offer_price"}
