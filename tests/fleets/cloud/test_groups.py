"""Compute groups: made in one call, one instance for each job, ended as one."""

from dataclasses import replace

import pytest

from backends.protocol import Machine, MachineState
from dstackd.core.changes import atomic_changes
from fleets.audit.reconciler import audit_account
from fleets.cloud.machines import reconcile_machine
from fleets.cloud.steps import give_up
from fleets.decisions.groups import decide_group, decide_member
from fleets.decisions.terminations import Termination
from fleets.instances import begin_termination
from fleets.models import Instance, Launch
from fleets.models.audit import Orphan
from tests.fleets.cloud.orders import ending_of, fresh, outlast_read_lag, submit_to_group
from tests.support.clouds import on_clouds_with

on_groups = on_clouds_with("compute_groups")

GROUP = Machine("group", MachineState.RUNNING)
UP = Machine("pod", MachineState.RUNNING, "192.0.2.1")
PULLING = Machine("pod", MachineState.STARTING, message="Pulling.")
CASES = {
    "every member can be reached": ([UP, UP], MachineState.RUNNING, ""),
    "none is ranked yet": ([], MachineState.STARTING, ""),
    "one is not listed yet": ([UP], MachineState.STARTING, ""),
    "one has no address yet": ([UP, Machine("pod", MachineState.RUNNING)], MachineState.STARTING, ""),
    "one says why it is slow": ([UP, PULLING], MachineState.STARTING, "Pulling."),
    "one is lost": ([PULLING, Machine("pod", MachineState.GONE)], MachineState.GONE, "Node 1: gone"),
}


@pytest.mark.parametrize(("members", "state", "message"), CASES.values(), ids=CASES.keys())
def test_a_group_runs_once_all_its_members_do(members, state, message):
    whole = decide_group(GROUP, members, 2)
    assert (whole.state, whole.message) == (state, message)


def test_a_member_that_is_not_listed_is_not_lost():
    assert [decide_member(GROUP, [UP], rank).state for rank in (0, 1)] == ["running", "starting"]


def by_rank(cloud):
    return sorted(cloud.machines(), key=lambda vm: vm.rank)


@on_groups
def test_each_job_gets_the_member_of_its_rank_and_the_group_goes_with_the_last(sky, cloud):
    run, instances = submit_to_group(sky)
    sky.boot()
    assert cloud.count("launch") == 1
    assert [sky.allocation(run, job).instance.hostname for job in (0, 1)] == [
        vm.address for vm in by_rank(cloud)
    ]
    assert len({fresh(it).internal_address for it in instances}) == 2
    for job in (0, 1):
        sky.start(run, job)

    audit_account(sky.account.id, now=sky.now)
    assert (Orphan.objects.count(), Instance.objects.filter(machine_due_at__lte=sky.now).count()) == (0, 0)

    sky.end(run, 0)
    sky.work(seconds=30)
    assert ([fresh(it).status for it in instances], len(cloud.machines())) == (["terminating", "busy"], 2)
    sky.end(run, 1)
    outlast_read_lag(sky)
    assert ([fresh(it).status for it in instances], cloud.machines()) == (["terminated"] * 2, [])
    assert (sky.api.get(run)["status"], cloud.count("terminate")) == ("done", 1)


@on_groups
def test_two_runs_in_one_fleet_get_a_group_each(sky, cloud):
    holds = [submit_to_group(sky)[1] for _ in range(2)]
    sky.work(seconds=10)
    groups = [{instance.launches.get().machine_id for instance in hold} for hold in holds]
    assert [len(ids) for ids in groups] == [1, 1]
    assert (groups[0] != groups[1], len(cloud.machines())) == (True, 4)


@on_groups
def test_a_run_that_gets_no_host_either_takes_along_no_group_of_a_run_like_it(sky, cloud):
    cloud.is_slow = True
    _, starting = submit_to_group(sky)
    sky.work()
    _, luckless = submit_to_group(sky)
    last_try = Instance.dump_offer(replace(luckless[0].offer, is_container=False))
    Instance.objects.filter(id=luckless[0].id).update(offer_data=last_try)
    give_up(fresh(luckless[0]), Termination.NO_OFFERS, "", now=sky.now)
    reasons = [fresh(it).termination_reason for it in (*starting, *luckless)]
    assert reasons == ["", "", "no_offers", "master_failed"]


@on_groups
def test_a_group_that_loses_a_member_as_it_starts_is_replaced_whole(sky, cloud):
    cloud.is_slow = True
    _, instances = submit_to_group(sky)
    sky.work()
    cloud.end(by_rank(cloud)[1], "stopped")
    cloud.is_slow = False
    outlast_read_lag(sky)
    assert cloud.machines() == cloud.vms[2:]
    assert [fresh(it).hostname for it in instances] == [vm.address for vm in by_rank(cloud)]


@on_groups
def test_a_group_that_one_of_its_instances_has_left_is_given_back_and_no_other_is_made(sky, cloud):
    cloud.is_slow = True
    _, (first, second) = submit_to_group(sky)
    sky.work()
    with atomic_changes() as changes:
        begin_termination(changes, fresh(second), Termination.BY_USER, now=sky.now)
    cloud.is_slow = False
    cloud.catch_up()
    sky.skip_quietly(seconds=10)
    reconcile_machine(first.id, now=sky.now)  # Before its run has noticed.
    assert "was terminated meanwhile" in first.launches.get().failure
    outlast_read_lag(sky)
    assert (fresh(first).status, len(cloud.vms), cloud.machines()) == ("terminated", 2, [])


@on_groups
def test_a_member_that_dies_under_its_job_ends_the_run_and_the_group(sky, cloud):
    run, instances = submit_to_group(sky)
    sky.boot()
    for job in (0, 1):
        sky.start(run, job)
    cloud.end(by_rank(cloud)[1], "stopped")
    sky.sweep_machines(times=5)  # No link holds them.
    sky.work(seconds=10)
    assert (fresh(instances[1]).termination_reason, len(cloud.machines())) == ("vanished", 2)
    assert ending_of(sky, run, 1)[0] == "instance_unreachable"
    sky.end(run, 0, ending="stopped")
    outlast_read_lag(sky)
    assert (sky.api.get(run)["status"], cloud.machines()) == ("failed", [])


@on_groups
def test_a_group_that_no_launch_owns_is_one_orphan_at_the_price_of_all(sky, cloud, settings):
    _, (first, _) = submit_to_group(sky)
    sky.work()
    Launch.objects.update(closed_at=sky.now)
    audit_account(sky.account.id, now=sky.now)
    assert Orphan.objects.get().price == pytest.approx(2 * fresh(first).offer.price, rel=0.05)
    audit_account(sky.account.id, now=sky.now + settings.ORPHAN_GRACE)
    assert cloud.machines() == []
