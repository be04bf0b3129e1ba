from moto.ec2.models.instance_types import INSTANCE_TYPES

from backends.aws.instance_types import FAMILIES, can_be_clustered
from backends.offers import Availability
from tests.backends.aws.support import OTHER_REGION, OTHER_ZONE, REGION, ROWS, ZONE, line, make_backend
from tests.backends.support import rows


def test_only_what_can_be_launched_is_listed(cloud):
    cloud.instance_types += ["m7g.large", "c7g.large", "g5g.xlarge", "g4ad.xlarge", "g6f.large"]
    cloud.not_offered = {(ZONE, cloud.GPU), (ZONE, "m5.xlarge"), (OTHER_ZONE, "m5.xlarge")}
    catalogue = rows(
        line(cloud.SMALL),
        line(cloud.GPU, gpu="nvidia"),
        line("m7g.large", arch="arm"),
        line("g5g.xlarge", gpu="nvidia", arch="arm"),
        line("m5.xlarge"),  # In no zone.
        line("c7g.large", arch="arm"),  # Not asked for.
        line("g6f.large", gpu="nvidia"),  # Not of the family g6.
        line("g4ad.xlarge", gpu="amd"),  # No image has its driver.
        line("t3.small", flags="aws-something-new"),
        line("t3.small", region=OTHER_REGION),
    )
    backend = make_backend(cloud, experimental_instance_types=["M7g.large", "g5g.xlarge", "g4ad.xlarge"])
    assert {
        it.offer.instance_type: (it.zones, it.disk_range_gb) for it in backend.survey(catalogue).listings
    } == {
        cloud.SMALL: ((ZONE, OTHER_ZONE), (8, 16384)),
        cloud.GPU: ((OTHER_ZONE,), (75, 16384)),
        "m7g.large": ((ZONE, OTHER_ZONE), (8, 16384)),
        "g5g.xlarge": ((ZONE, OTHER_ZONE), (75, 16384)),
    }


def test_with_os_images_only_their_kinds_and_regions_are_listed(cloud):
    cloud.add_image(REGION, "gpu", size_gb=200)
    images = {"nvidia": {"name": "gpu", "user": "admin"}}
    backend = make_backend(cloud, regions=list(cloud.REGIONS), os_images=images)
    assert backend.check() == cloud.account_id
    listed = {
        (it.offer.instance_type, it.offer.region, it.disk_range_gb) for it in backend.survey(ROWS).listings
    }
    assert listed == {(cloud.GPU, REGION, (200, 16384)), (cloud.BIG, REGION, (200, 16384))}


def lacking_quota(backend):
    listings = backend.survey(ROWS).listings
    assert len(listings) == 6
    return {
        (it.offer.instance_type, it.offer.spot) for it in listings if it.availability is Availability.NO_QUOTA
    }


def test_a_type_has_no_quota_if_one_machine_exceeds_it(cloud, backend):
    limits = {"L-417A185B": 191, "L-7212CCBC": 192, "L-3819A6DF": 0, "L-1216C47A": 1}
    cloud.quotas = {(REGION, code): vcpus for code, vcpus in limits.items()}
    assert lacking_quota(backend) == {(cloud.BIG, False), (cloud.GPU, True), (cloud.SMALL, False)}
    cloud.denied = {"servicequotas:GetServiceQuota"}
    assert lacking_quota(make_backend(cloud)) == set()


def test_a_region_that_fails_hides_no_other(cloud):
    cloud.denied = {OTHER_REGION}
    found = make_backend(cloud, regions=list(cloud.REGIONS)).survey(ROWS)
    assert {it.offer.region for it in found.listings} == {REGION}
    assert "UnauthorizedOperation" in found.unseen[OTHER_REGION]


def test_a_large_catalogue_takes_no_more_calls_than_a_small_one(cloud):
    make_backend(cloud).survey(ROWS)
    few = len(cloud.calls)
    assert len(make_backend(cloud).survey(ROWS * 4200).listings) == 25_200
    assert len(cloud.calls) == 2 * few


def test_what_is_assumed_of_types_agrees_with_awss_descriptions():
    assert {name.partition(".")[0] for name in INSTANCE_TYPES} >= FAMILIES
    for name, described in INSTANCE_TYPES.items():
        if name.partition(".")[0] in {*FAMILIES, "t2", "t3a", "t4g", "m7i-flex"}:
            assert can_be_clustered(name) == (
                "cluster" in described["PlacementGroupInfo"]["SupportedStrategies"]
            )
