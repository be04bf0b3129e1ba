from datetime import timedelta
from uuid import uuid4

from fleets.instance_reconciler import due_instance_ids
from fleets.local import join_local_fleet
from tests.support.api import latest


def shown(api):
    return api.post("/api/instances/list", {"only_active": True})


def test_a_short_outage_changes_nothing_for_the_jobs_but_keeps_new_ones_away(api, estate):
    host = estate.add_host(blocks=2)
    running = api.submit()
    estate.start(running)

    estate.sweep_machines(times=20)
    waiting = api.submit(retry=True)
    estate.settle()
    assert shown(api)[0]["unreachable"] is True
    assert "rack-0 is unreachable" in api.get(waiting)["status_message"]

    estate.answer(host)
    estate.settle()
    assert [api.get(run)["status"] for run in (running, waiting)] == ["running", "provisioning"]


def test_a_host_silent_for_two_minutes_loses_its_jobs_but_stays_in_its_fleet(api, estate):
    estate.add_host()
    run = api.submit()
    estate.start(run)

    estate.sweep_machines(times=25)

    job = latest(api.get(run))
    assert (job["status"], job["termination_reason"]) == ("failed", "instance_unreachable")
    assert "'rack-0' did not answer for 120 s" in job["termination_reason_message"]
    assert [(row["status"], row["busy_blocks"]) for row in shown(api)] == [("idle", 0)]
    assert due_instance_ids(estate.now + timedelta(days=1)) == []


def test_time_during_which_the_server_was_down_does_not_count(api, estate):
    estate.add_host()
    run = api.submit()
    estate.start(run)
    estate.sweep_machines(times=3, every=3600)
    assert (api.get(run)["status"], shown(api)[0]["unreachable"]) == ("running", False)


def test_a_fleet_in_use_cannot_be_deleted_and_an_idle_one_goes_with_its_instances(api, estate):
    estate.add_host()
    run = api.submit()
    estate.start(run)
    assert "Jobs are running on 'rack-0'" in api.refused("fleets/delete", {"names": ["rack"]}).message

    estate.end(run)
    api.post("fleets/delete", {"names": ["rack"]})
    estate.let_hosts_leave()

    assert (api.post("fleets/list"), shown(api)) == ([], [])
    assert api.refused("fleets/get", {"name": "rack"}).code == "resource_not_exists"
    assert api.get(run)["fleet"]["name"] == "rack"


def test_a_new_instance_takes_the_lowest_free_number(api, estate):
    for _ in range(3):
        estate.add_host()
    assert (
        "no instance 7"
        in api.refused("fleets/delete_instances", {"name": "rack", "instance_nums": [1, 7]}).message
    )
    api.post("fleets/delete_instances", {"name": "rack", "instance_nums": [1]})
    estate.let_hosts_leave()
    assert estate.add_host().name == "rack-1"


def test_only_global_admins_delete_the_local_fleet(api_as, estate):
    estate.add_host("local")
    api_as("lead", "admin").refused("fleets/delete", {"names": ["local"]}, status=403)


def test_a_project_with_a_fleet_cannot_be_deleted(api, estate):
    estate.add_host()
    assert "'rack'" in api.refused("/api/projects/delete", {"projects_names": ["main"]}).message


def test_each_machine_joins_the_local_fleet_once(project):
    here, there = uuid4(), uuid4()
    names = [join_local_fleet(project, machine, blocks=None).name for machine in (here, there, here)]
    assert names == ["local-0", "local-1", "local-0"]


def test_a_deleted_local_fleet_returns_at_the_next_start(api, project):
    machine = uuid4()
    old = join_local_fleet(project, machine, blocks=None)
    api.post("fleets/delete", {"names": ["local"]})
    assert join_local_fleet(project, machine, blocks=None).fleet_id != old.fleet_id


def test_a_new_number_of_blocks_waits_until_the_instance_is_idle(api, estate, project):
    machine = uuid4()
    estate.answer(join_local_fleet(project, machine, blocks=2))
    run = api.submit()
    estate.start(run)

    assert join_local_fleet(project, machine, blocks=8).total_blocks == 2
    estate.end(run)
    assert shown(api)[0]["total_blocks"] == 8


def test_a_machine_set_to_no_blocks_finishes_its_jobs_takes_no_more_and_leaves(api, estate, project):
    machine = uuid4()
    estate.answer(join_local_fleet(project, machine, blocks=2))
    running = api.submit()
    estate.start(running)

    join_local_fleet(project, machine, blocks=0)
    late = api.submit()
    estate.end(running)

    assert "local-0 is leaving" in latest(api.get(late))["termination_reason_message"]
    assert (api.get(running)["status"], shown(api)[0]["status"]) == ("done", "terminating")
    assert join_local_fleet(project, machine, blocks=0) is None


def test_a_host_that_never_finishes_its_clean_up_is_let_go_after_ten_minutes_of_trying(api, estate):
    estate.add_host()
    api.post("fleets/delete", {"names": ["rack"]})

    estate.sweep_machines(times=5, every=3600)
    assert shown(api)[0]["status"] == "terminating"

    estate.sweep_machines(times=32, every=19)
    assert shown(api) == []
    assert any("folder may be left" in event for event in api.events())
