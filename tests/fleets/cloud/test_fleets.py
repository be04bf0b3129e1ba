from itertools import pairwise

import pytest

from backends.calls import backend_of
from backends.errors import Fatal
from fleets.cloud.placement_groups import reconcile_placement_group
from fleets.models import PlacementGroup
from tests.support.cloud_estate import cloud_fleet
from tests.support.clouds import on_every_cloud
from tests.support.fleets import fleet_spec
from tests.support.keys import Key


def test_the_plan_lists_what_the_fleet_would_launch_and_changes_nothing(sky, api, cloud):
    plan = api.post("fleets/get_plan", {"spec": cloud_fleet(resources={"gpu": 1, "disk": "250GB.."})})
    offers = plan["offers"]
    assert [(it["instance"]["name"], it["region"]) for it in offers] == [
        (cloud.GPU, it) for it in cloud.REGIONS
    ]
    assert offers[0]["instance"]["resources"]["disk"] == {"size_mib": 250 * 1024}
    assert sorted(offers[0]["availability_zones"]) == sorted(cloud.zones(cloud.REGIONS[0]))
    assert (plan["total_offers"], plan["max_offer_price"], plan["action"]) == (
        2,
        offers[1]["price"],
        "create",
    )
    assert api.post("fleets/list") == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"nodes": None}, "needs `nodes`"),
        ({"blocks": 1000}, "The limit is 256"),
        ({"tags": {"dstackd-server": "x"}}, "`dstackd-server`"),
        ({"reservation": "cr-1", "spot_policy": "spot"}, "no spot machines"),
    ],
)
def test_a_fleet_that_cannot_work_is_refused(api, fields, cause):
    assert cause in api.refused("fleets/get_plan", {"spec": cloud_fleet(**fields)}).message


@pytest.mark.parametrize("cloud", ["gcp"], indirect=True)
def test_tags_that_the_provider_forbids_are_refused_for_fleets_and_runs(sky, api):
    tags = {"Team": "Vision Lab"}
    assert "Team" in api.refused("fleets/get_plan", {"spec": cloud_fleet(tags=tags)}).message
    run_spec = {"configuration": {"type": "task", "commands": ["true"], "tags": tags}}
    assert "gcp" in api.refused("runs/get_plan", {"run_spec": run_spec}).message.lower()
    api.post("fleets/get_plan", {"spec": cloud_fleet(tags=tags, backends=["aws"])})


def test_it_starts_at_its_target_and_idle_instances_go_down_to_its_minimum(sky, cloud):
    sky.apply(nodes={"min": 1, "target": 3, "max": 4})
    assert sky.statuses() == ["pending"] * 3
    sky.boot()
    sky.jump(days=2, hours=23)
    assert sky.statuses() == ["idle"] * 3
    sky.jump(hours=2)
    sky.work(seconds=10)
    assert [row.termination_reason for row in sky.instances()] == ["", "idle_timeout", "idle_timeout"]
    assert len(cloud.machines()) == 1


def test_it_is_topped_up_ever_more_slowly_until_it_is_updated(sky, api):
    sky.apply(nodes=1, instance_types=["none"])
    sky.work(seconds=260)
    times = [row.finished_at for row in sky.instances()]
    pauses = [(later - earlier).total_seconds() // 10 for earlier, later in pairwise(times)]
    assert pauses == [3, 6, 12]
    (shown,) = api.post("fleets/get", {"name": "pool"})["instances"]
    assert (shown["name"], shown["termination_reason"]) == ("pool-0", "no_offers")
    assert shown["backend"]  # The CLI prints the region, and so the cause, only beside one.
    assert shown["region"].startswith("No offer fits")
    assert (
        "aws has no offer for those `resources` and `instance_types`" in shown["termination_reason_message"]
    )

    sky.apply(nodes=1)
    assert sky.statuses() == ["pending"]
    sky.boot()
    api.post("fleets/delete_instances", {"name": "pool", "instance_nums": [0]})
    sky.work(seconds=20)
    assert sky.statuses() == []
    sky.work(seconds=20)
    assert sky.statuses() == ["provisioning"]


def test_an_update_replaces_what_no_longer_fits_once_idle_and_never_passes_the_maximum(sky, api, cloud):
    sky.apply(nodes=3)
    sky.boot()
    run = api.submit()
    sky.start(run)
    cloud.is_slow = True
    sky.apply(nodes=2, regions=[cloud.REGIONS[1]])
    sky.work(seconds=60)
    assert sorted(sky.statuses()) == ["busy", "terminating", "terminating"]
    cloud.is_slow = False
    cloud.catch_up()
    sky.end(run)
    sky.work(seconds=120)
    assert [vm.region for vm in cloud.machines()] == [cloud.REGIONS[1]] * 2
    assert [row.termination_reason for row in sky.instances()[:3]] == ["fleet_spec_mismatch"] * 3

    sky.boot()
    sky.apply(nodes="0..1", regions=[cloud.REGIONS[1]], blocks=2)
    sky.work(seconds=10)
    (left,) = api.post("fleets/get", {"name": "pool"})["instances"]
    assert (left["status"], left["total_blocks"], len(cloud.machines())) == ("idle", 2, 1)


def test_what_cannot_change_in_place_and_a_stale_plan_are_refused(sky, api, tmp_path):
    seen = sky.apply(nodes=1)
    host = {"hostname": "a.test", "user": "me", **Key(tmp_path / "key").fields(inline=True)}
    changes = {"`placement`": cloud_fleet(placement="cluster"), "`ssh_config`": fleet_spec("pool", [host])}
    for cause, spec in changes.items():
        assert api.post("fleets/get_plan", {"spec": spec})["action"] == "create"
        assert cause in api.refused("fleets/apply", {"plan": {"spec": spec}, "force": True}).message
    update = {"plan": {"spec": cloud_fleet(nodes="1..2"), "current_resource": seen}}
    api.post("fleets/apply", update)
    assert "not as the plan saw it" in api.refused("fleets/apply", update).message


@on_every_cloud
def test_a_cluster_follows_its_first_instance_into_one_group_which_goes_with_it(sky, api, cloud):
    first_zone, second_zone = sorted(cloud.zones(cloud.REGIONS[0]))
    cloud.sold_out = {(first_zone, cloud.BIG)}
    sky.apply(nodes=3, placement="cluster", resources={"gpu": "H100:8"}, regions=[cloud.REGIONS[0]])
    sky.work(seconds=20)
    cloud.sold_out = set()
    sky.jump(minutes=4)
    sky.apply(nodes=4, placement="cluster", resources={"gpu": "H100:8"})
    sky.work(seconds=20)
    (group,) = cloud.placement_groups()
    assert [(vm.zone, vm.placement_group) for vm in cloud.machines()] == [(second_zone, group)] * 4

    api.post("fleets/delete", {"names": ["pool"]})
    sky.work(seconds=60)
    left = (cloud.machines(), list(cloud.placement_groups()), list(cloud.addresses()))
    assert (left, PlacementGroup.objects.count()) == (([], [], []), 0)


def test_those_who_wait_for_a_clusters_first_instance_fail_with_it_and_its_groups_go(sky, cloud):
    cloud.fail("launch", "no_capacity", times=100)
    sky.apply(nodes={"min": 0, "target": 3}, placement="cluster", resources={"gpu": "H100:8"})
    sky.work(seconds=40)
    assert [row.termination_reason for row in sky.instances()] == [
        "no_offers",
        "master_failed",
        "master_failed",
    ]
    assert (cloud.count("launch"), list(cloud.placement_groups())) == (4, [])
    assert sum("is deleted" in message for message in sky.api.events()) == len(cloud.REGIONS)


def test_lowering_the_maximum_calls_off_launches_before_it_ends_a_machine(sky, cloud):
    sky.apply(nodes=1)
    sky.boot()
    sky.apply(nodes=4)
    sky.apply(nodes=1)
    sky.work()
    assert (sky.statuses(), len(cloud.vms)) == (["idle"], 1)


def test_an_instance_that_is_starting_does_not_let_the_last_ready_one_retire(sky, api):
    sky.apply(nodes="1..2", idle_duration=0)
    sky.boot()
    api.submit(resources={"gpu": 1})
    sky.work(seconds=10)
    assert sky.statuses() == ["idle", "provisioning"]


def test_any_words_of_a_provider_that_keeps_a_placement_group_are_stored_and_told_once(sky, monkeypatch):
    def refuse(*_):
        raise Fatal("In use\0.")

    monkeypatch.setattr(backend_of(sky.account), "delete_placement_group", refuse)
    place = {"fleet_id": sky.apply()["id"], "account": sky.account, "region": sky.cloud.REGIONS[0]}
    group = PlacementGroup.objects.create(**place, due_at=sky.now)
    for _ in range(2):
        reconcile_placement_group(group.id, now=sky.now)
    assert PlacementGroup.objects.get().failure == "In use\\0."
    assert sum("is not deleted yet" in message for message in sky.api.events()) == 1
