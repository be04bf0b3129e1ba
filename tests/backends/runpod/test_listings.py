from backends.offers import Availability, Feature
from tests.backends.runpod.support import AMD, BIG, FAR_REGION, GPU, REGION, SMALL, listings
from tests.backends.support import make_backend


def lacking(backend):
    return {key for key, it in listings(backend).items() if it.availability is Availability.NOT_AVAILABLE}


def test_prices_are_runpods_of_the_moment_except_for_clusters(cloud):
    cloud.dearness = 2
    found = listings(make_backend(cloud, regions=[REGION, "COMMUNITY"], community_cloud=True))
    assert {key: it.offer.price for key, it in found.items()} == {
        (SMALL, REGION, False): 0.16,
        (GPU, REGION, False): 0.8,
        (GPU, "COMMUNITY", False): 0.4,
        (AMD, REGION, False): 7,
        (BIG, REGION, False): 48,
        (BIG, REGION, True): 30,
    }


def test_stock_is_by_type_place_and_count(cloud, backend):
    assert lacking(backend) == set()
    cloud.sold_out, cloud.most_free = {(REGION, SMALL), (FAR_REGION, GPU)}, 4
    eights = {(BIG, region, is_cluster) for region in cloud.REGIONS for is_cluster in (False, True)}
    assert lacking(backend) == {(SMALL, REGION, False), (GPU, FAR_REGION, False), *eights}


def test_each_kind_of_offer_says_what_it_cannot_give(cloud):
    found = listings(make_backend(cloud, regions=None, community_cloud=True))
    for key, lacks, sizes, disks in [
        ((SMALL, REGION, False), {Feature.NODES, Feature.MANY_VOLUMES}, (), (1, 400)),
        ((GPU, "COMMUNITY", False), {Feature.NODES, Feature.VOLUMES, Feature.MANY_VOLUMES}, (), (1, 16384)),
        (
            (BIG, REGION, True),
            {Feature.SEVERAL_VOLUMES, Feature.VOLUMES_BY_NODE},
            (*range(2, 9),),
            (1, 16384),
        ),
    ]:
        assert set(found[key].traits.lacks) == {Feature.PRIVILEGED, Feature.INSTANCE_VOLUMES, *lacks}
        assert (found[key].traits.group_sizes, found[key].disk_range_gb) == (sizes, disks)


def test_a_country_is_offered_only_by_name_and_where_a_pod_can_be_kept_in_it(cloud):
    def regions(**fields):
        return {region for _, region, _ in listings(make_backend(cloud, **fields))}

    secure = {*cloud.REGIONS, cloud.OTHER_REGION}
    assert regions(regions=None) == secure
    assert regions(regions=None, community_cloud=True) == {*secure, "COMMUNITY"}
    assert regions(regions=[REGION, "NL"]) == {REGION}
    assert regions(regions=["NL", "CA"], community_cloud=True) == {"NL", "CA"}
    assert lacking(make_backend(cloud, regions=["NL", "CA"], community_cloud=True)) == {(GPU, "CA", False)}


def test_rows_that_cannot_be_launched_are_hidden_and_a_retired_type_is_out_of_stock(backend):
    found = listings(
        backend,
        f"spot,{REGION},1,6,31,1,L4,24,True,,nvidia,,x86,{{}}",
        f"flagged,{REGION},1,6,31,1,L4,24,False,,nvidia,runpod-new,x86,{{}}",
        f"cpu3g-6-24,{REGION},1,6,24,0,,,False,60,,runpod-cpu,x86,{{}}",
        f"countless,{REGION},1,6,31,8,L4,24,False,,nvidia,runpod-cluster,x86,{{}}",
        f"retired,{REGION},1.5,6,31,1,K80,12,False,,nvidia,,x86,{{}}",
    )
    (extra,) = [it for (name, *_), it in found.items() if name not in (SMALL, GPU, BIG, AMD)]
    assert (extra.offer.instance_type, extra.offer.price) == ("retired", 1.5)
    assert extra.availability is Availability.NOT_AVAILABLE


def test_only_a_prepaid_account_that_is_seen_to_be_empty_has_no_balance(cloud, backend):
    for cloud.balance, cloud.denied, expected in [
        (0, set(), Availability.NO_BALANCE),
        (None, set(), Availability.AVAILABLE),
        (0, {"billing:read"}, Availability.AVAILABLE),
    ]:
        assert {it.availability for it in listings(backend).values()} == {expected}
