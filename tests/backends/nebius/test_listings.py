from uuid import uuid4

import pytest

from backends.errors import Fatal, NoCapacity, Throttled
from backends.offers import Availability
from tests.backends.nebius.support import (
    FAR_REGION,
    REGION,
    launched,
    listings,
    make_backend,
    order_for,
    survey,
)


def test_only_what_the_project_can_launch_is_listed(cloud, backend):
    cloud.store.find("Platform", cloud.projects[REGION], "cpu-e2")["status"].clear()
    cloud.store.add("Platform", cloud.projects[REGION], "gpu-gb200", spec={"presets": [{"name": "4gpu"}]})
    lines = [
        f"{cloud.SMALL},{REGION},1,2,8,0,,,False,,,,x86,",
        f"{cloud.SMALL},{REGION},1,2,8,0,,,True,,,,x86,",
        f"{cloud.SMALL},eu-west1,1,2,8,0,,,False,,,,x86,",
        f"cpu-e2 999vcpu,{REGION},1,999,8,0,,,False,,,,x86,",
        f"gpu-gb200 4gpu,{REGION},1,2,8,4,GB200,186,False,,nvidia,,x86,",
        f"{cloud.GPU},{REGION},1,8,32,1,L40S,24,False,,nvidia,new-flag,x86,",
    ]
    (listing,) = survey(backend, lines).listings
    assert (listing.offer.instance_type, listing.offer.region, listing.offer.spot) == (
        cloud.SMALL,
        REGION,
        False,
    )

    cloud.roles[cloud.projects[FAR_REGION]] = None
    found = survey(backend, lines)
    assert (found.listings, list(found.unseen)) == ([listing], [FAR_REGION])


def test_an_offer_lacks_quota_where_one_machine_exceeds_a_known_limit(cloud, backend):
    def lacking():
        found = listings(backend, cloud.catalogue())
        return {key for key, it in found.items() if it.availability is Availability.NO_QUOTA}

    project_id = cloud.projects[REGION]
    cloud.add_quota(cloud.tenant_id, "compute.instance.gpu.h100", 4)
    cloud.add_quota(project_id, "compute.instance.gpu.h100", 32)
    cloud.add_quota(project_id, "compute.instance.gpu.l40s", None)
    cloud.add_quota(project_id, "compute.instance.non-gpu.vcpu", 0)
    assert lacking() == {(cloud.BIG, False), (cloud.SMALL, False)}

    block = {
        "region": REGION,
        "current_limit": 8,
        "resource_affinity": {"compute_v1": {"platform": "gpu-h100-sxm"}},
    }
    cloud.store.add("CapacityBlockGroup", cloud.tenant_id, "ours", status=block)
    cloud.add_quota(cloud.tenant_id, "compute.instance.preemptible.count", 0)
    assert lacking() == {(cloud.SMALL, False), *((name, True) for name in cloud.TYPES)}


def test_a_cluster_is_made_on_an_allowed_fabric(cloud):
    def fabrics(backend, name):
        listing = listings(backend, cloud.catalogue())[name, False]
        return backend.fabrics_of(listing.offer, listing.details, None)

    backend = make_backend(cloud, fabrics=["us-central1-a", "Fabric-3"])
    assert (fabrics(backend, cloud.BIG), fabrics(backend, cloud.GPU)) == (["fabric-3"], [])
    with pytest.raises(Fatal, match="`fabrics` has fabric3, but the catalogue only fabric-2, fabric-3"):
        fabrics(make_backend(cloud, fabrics=["fabric3"]), cloud.BIG)

    cloud.is_slow, token = True, uuid4()
    for step in (
        lambda: backend.create_placement_group(REGION, "fabric-3", "ours", token),
        lambda: backend.delete_placement_group(REGION, "ours"),
    ):
        with pytest.raises(Throttled):
            step()
        (cluster,) = cloud.store.of["GpuCluster"].values()
        assert cluster["spec"] == {"infiniband_fabric": "fabric-3"}
        cloud.catch_up()
        step()

    cloud.store.add("GpuCluster", cloud.projects[REGION], "theirs")
    with pytest.raises(Fatal, match="not this server's"):
        backend.create_placement_group(REGION, "fabric-3", "theirs", uuid4())
    backend.delete_placement_group(REGION, "theirs")
    assert cloud.placement_groups() == ["theirs"]


def test_a_preemptible_machine_pays_no_more_than_its_offer(cloud, backend):
    def at(price):
        return listings(backend, [f"{cloud.BIG},{REGION},{price},128,1600,8,H100,80,True,,nvidia,,x86,"])[
            cloud.BIG, True
        ]

    def caps():
        policies = cloud.store.of["PricingPolicy"].values()
        return [it["spec"]["pricing"]["max_price_v1"]["max_price"] for it in policies]

    first = at(10.001)
    assert first.offer.price == 10.008
    for _ in range(2):
        launched(backend, first)
    launched(backend, listings(backend, cloud.catalogue())[cloud.GPU, True])
    backend.prepare(order_for(at(12)))
    assert caps() == ["1.251", "1.500"]

    for policy in cloud.store.of["PricingPolicy"].values():
        policy["metadata"]["created_at"] = "2020-01-01T00:00:00Z"
    backend.prepare(order_for(at(16)))
    with pytest.raises(NoCapacity, match=r"spot price is above the offer's \$0.250"):
        backend.prepare(order_for(at(2)))
    assert caps() == ["1.251", "2.000", "0.250"]
