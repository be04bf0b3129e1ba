"""Placement groups where a region has several fabrics."""

from fleets.models import PlacementGroup
from tests.support.clouds import on_clouds

pytestmark = on_clouds("nebius")


def apply_cluster(sky, size):
    fields = {"resources": {"gpu": "H100:8"}, "regions": [sky.cloud.REGIONS[0]]}
    sky.apply(nodes={"min": 0, "target": size}, placement="cluster", **fields)
    sky.work(seconds=10)


def fabrics_tried(instance):
    return list(instance.launches.order_by("created_at").values_list("fabric", flat=True))


def test_a_cluster_falls_through_to_a_fabric_with_room_and_stays_on_it(sky, cloud):
    full, free = cloud.FABRICS[cloud.REGIONS[0]]
    cloud.sold_out = {(full, cloud.BIG)}
    apply_cluster(sky, 2)
    cloud.sold_out = set()
    apply_cluster(sky, 3)
    assert [fabrics_tried(it) for it in sky.instances()] == [[full, free], [free], [free]]
    group = PlacementGroup.objects.get()
    assert (group.fabric, list(cloud.placement_groups())) == (free, [str(group)])
    assert [vm.placement_group for vm in cloud.machines()] == [str(group)] * 3

    cloud.sold_out = {(free, cloud.BIG)}
    apply_cluster(sky, 4)
    late = sky.instances()[-1]
    assert (fabrics_tried(late), late.termination_reason) == ([free], "no_offers")
    assert f"on {free}" in late.status_message

    sky.api.post("fleets/delete", {"names": ["pool"]})
    sky.work(seconds=10)
    assert (cloud.machines(), list(cloud.placement_groups()), list(cloud.leftovers())) == ([], [], [])
