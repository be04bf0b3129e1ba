from datetime import timedelta

import pytest

from backends.errors import Fatal, NoBalance, Throttled
from backends.market import Market, Shelf, Stall, Wish
from backends.matching import OfferFilter
from backends.needs import Found, Need, merged
from backends.offers import Availability, Feature
from backends.resources import Range
from backends.vastai import sampling, searching
from backends.vastai.api import LIMITS, Ration
from backends.vastai.names import gpu_name, spellings_of
from backends.vastai.sampling import ENOUGH_OF_A_MODEL
from tests.backends.support import make_backend

RATIONS = {it: LIMITS[it] for it in Ration}  # The stand-in lifts them.


def on_demand(cloud, **config):
    listings = make_backend(cloud, cloud.config | config).survey([]).listings
    return {int(it.offer.instance_type): it for it in listings if not it.offer.spot}


def test_gpus_have_the_names_and_sizes_that_users_write(cloud):
    cards = {
        ("RTX 4090", 24564): ("RTX4090", 24),
        ("RTX 3080 Ti", 12288): ("RTX3080Ti", 12),
        ("RTX 2080 Ti", 22528): ("RTX2080Ti", 22),
        ("RTX A6000", 49140): ("A6000", 48),
        ("RTX 6000Ada", 46068): ("RTX6000Ada", 48),
        ("Tesla T4", 15360): ("T4", 16),
        ("L4", 23034): ("L4", 24),
        ("A100 PCIE", 40960): ("A100", 40),
        ("A100_SXM4", 81920): ("A100", 80),
        ("H100 SXM", 81559): ("H100", 80),
        ("H100 NVL", 95830): ("H100NVL", 94),
        ("H200", 143771): ("H200", 141),
        ("B200", 183359): ("B200", 180),
    }
    ids = [cloud.market.add(gpu_name=name, gpu_ram=mib)["id"] for name, mib in cards]

    listed = on_demand(cloud)

    gpus = [listed[ask_id].offer.hardware.gpus[0] for ask_id in ids]
    assert [(gpu.name, gpu.memory_mib / 1024) for gpu in gpus] == list(cards.values())


def test_an_offer_is_its_share_of_the_machine_at_the_price_with_the_jobs_disk(cloud, backend):
    shelf = Shelf(backend.survey([]).listings)

    def search(disk_gb, **fields):
        wish = Wish([OfferFilter(instance_types=[cloud.GPU])], [Range[float](min=disk_gb)], **fields)
        return list(Market([Stall(None, "vastai", shelf)]).search(wish))

    spot, whole = search(400)
    assert (spot.offer.spot, spot.price, whole.price) == (True, 0.3, 0.5)
    hardware, traits = whole.hardware, whole.listing.traits
    assert (hardware.cpus, hardware.memory_mib / 1024, hardware.arch) == (16, 64, "x86")
    assert (hardware.gpus[0].compute_capability, traits.reliability, traits.score) == ((8, 9), 0.99, 200)
    assert search(1001) == search(400, needs=[Feature.NODES]) == []
    assert search(400, needs=[Feature.REGISTRY_AUTH])


def test_what_cannot_run_a_job_or_is_not_wanted_is_left_out(cloud):
    usual = set(on_demand(cloud))
    unusable = [
        {"verification": "unverified"},
        {"rentable": False},
        {"rented": True},
        {"direct_port_count": 0},
        {"duration": 3600},
        {"cuda_max_good": 12.2},
        {"cpu_cores": None},
        {"cpu_cores_effective": 0.5},
        {"dph_base": None},
        {"disk_space": 7},
        {"gpu_name": "[/red]"},
        {"gpu_name": None},
    ]
    for fields in unusable:
        cloud.market.add(**fields)
    at_home, next_door, nowhere = (
        cloud.market.add(**fields)["id"]
        for fields in ({"hosting_type": 0}, {"geolocation": "New York, US"}, {"geolocation": None})
    )

    assert set(on_demand(cloud)) == usual | {at_home}
    assert set(on_demand(cloud, community_cloud=False)) == usual
    assert set(on_demand(cloud, regions=["US-NewYork"])) == {next_door}
    assert on_demand(cloud, regions=[])[nowhere].offer.region == "unknown"

    for ask in cloud.market.asks.values():
        ask["storage_cost"] = "cheap"
    with pytest.raises(Fatal, match="`storage_cost`"):
        on_demand(cloud)


def test_common_gpus_crowd_no_rare_one_out_of_the_sample(cloud, backend):
    for rank, name in enumerate(["RTX 5090", "RTX 3090"]):
        for _ in range(200):
            cloud.market.add(gpu_name=name, score=1000 - rank)
            cloud.market.add(gpu_name=name, score=1000 - rank, num_gpus=2)
    rare = [cloud.market.add(gpu_name="B200", score=1, num_gpus=count)["id"] for count in (1, 1, 2, 4, 8)]

    offers = [it.offer for it in backend.survey([]).listings if not it.offer.spot]

    assert {int(it.instance_type) for it in offers} >= set(rare)
    assert sum(it.hardware.gpus[0].name == "RTX3090" for it in offers) >= 2 * ENOUGH_OF_A_MODEL


def need(resources=None, **wanted):
    return Need.model_validate({"filters": [{"spot": False} | wanted], "resources": [resources or {}]})


def test_a_search_finds_what_better_scored_offers_would_hide(cloud):
    backend = make_backend(cloud, cloud.config | {"regions": []})
    for _ in range(searching.ROWS_A_SEARCH):
        cloud.market.add(score=1000)
    ratings = [{"type": "vastai", "min_reliability": 0.999}]
    cases = [
        (need({"gpu": "a100:2"}), {"gpu_name": "A100 SXM4", "num_gpus": 2}),
        (need({"gpu": "48GB"}), {"gpu_ram": 46068}),
        (need({"gpu": {"total_memory": 96}}), {"num_gpus": 4}),
        (need({"gpu": {"compute_capability": "10.0"}}), {"compute_cap": 1000}),
        (need({"cpu": "arm:20"}), {"cpu_arch": "arm64", "cpu_cores_effective": 20.5}),
        (need({"memory": "500GB.."}), {"cpu_ram": 2_000_000}),
        (need({"memory": "100GB.."}), {"cpu_cores_effective": 32, "score": 999}),
        (need({"disk": "900GB"}, max_price=0.45), {"storage_cost": 0.01, "score": 999}),
        (need({"disk": "2TB"}), {"disk_space": 2048}),
        (need(regions=["US-Ohio"]), {"geolocation": "Ohio, US", "score": 999}),
        (need(max_price=0.05), {"dph_base": 0.02}),
        (need(max_price=0.005, spot=True), {"min_bid": 0.001}),
        (need(backend_options=ratings), {"reliability": 0.9995}),
        (need(backend_options=[{"type": "vastai", "offer_order": "price"}]), {"dph_base": 0.01}),
        (need(instance_types=["9000", "g5.xlarge"]), {"ask_id": 9000}),
    ]
    for wanted, fields in cases:
        ask = cloud.market.add(**{"score": 1} | fields)
        assert str(ask["id"]) in {it.offer.instance_type for it in backend.search(wanted).listings}, fields

    cloud.market.add(gpu_name="L40S", cpu_cores=None)
    assert backend.search(need({"gpu": "L40S"})) == Found([], is_whole=True)

    calls = len(cloud.calls)
    for hopeless in (
        need({"gpu": 0}),
        need({"gpu": "amd"}),
        need(reservation="r"),
        need(instance_types=["t2"]),
    ):
        assert backend.search(hopeless) == Found([], is_whole=True)
    assert len(cloud.calls) == calls


def test_each_name_of_a_gpu_leads_back_to_vast_ais_own():
    names = (
        "A10g,A100 PCIE,A100 SXM4,A100X,GH200 SXM,H100 NVL,L40S,Tesla T4,GTX 1660 S,RTX 3060 laptop,"
        "RTX 3080 Ti,RTX 4070S Ti,RTX 4090D,Titan RTX,Titan Xp,Quadro GV100,Q RTX 8000,RTX A6000,RTX 6000Ada,"
        "RTX PRO 6000 WS,RTX PRO 6000 Max-Q"
    )
    assert [name for name in names.split(",") if name not in spellings_of(gpu_name(name).lower())] == []


def test_a_full_answer_replaces_only_the_offers_that_rank_above_its_last(cloud, backend):
    for score in range(1000, 1000 + searching.ROWS_A_SEARCH):
        cloud.market.add(score=score)
    best = cloud.market.add(score=2000)["id"]
    stored = backend.survey([]).listings
    del cloud.market.asks[best]

    kept = merged(stored, need(), backend.search(need()))

    assert {it.offer.instance_type for it in stored} - {it.offer.instance_type for it in kept} == {str(best)}


def test_the_rations_make_the_quota_last_the_day(cloud, backend):
    rows = {
        Ration.SAMPLES: sampling.MAX_SEARCHES * sampling.ROWS_A_SEARCH,
        Ration.SEARCHES: searching.ROWS_A_SEARCH,
    }
    assert sum((RATIONS[it].burst + RATIONS[it].per_second * 86400) * rows[it] for it in Ration) < 19_000

    LIMITS.update(RATIONS)
    for _ in range(RATIONS[Ration.SAMPLES].burst):
        backend.survey([])
    with pytest.raises(Throttled, match="held back"):
        backend.survey([])
    assert backend.search(need()).listings


def test_a_spent_quota_is_named_and_is_not_an_empty_market(cloud, backend):
    cloud.market.rows_left = 1
    with pytest.raises(Throttled, match="daily quota"):
        backend.survey([])


def test_an_empty_account_shows_its_offers_and_is_watched_without_spending_the_quota(cloud, backend):
    def availabilities():
        return {it.availability for it in backend.survey([]).listings}

    cloud.credit = -0.01
    assert availabilities() == {Availability.NO_BALANCE}
    rows_left, cloud.credit = cloud.market.rows_left, 0
    assert availabilities() == {Availability.NO_BALANCE}
    assert (cloud.market.rows_left, backend.survey([]).good_for) == (rows_left, timedelta())
    with pytest.raises(NoBalance):
        backend.search(need())
    cloud.credit = 5
    assert availabilities() == {Availability.AVAILABLE}
