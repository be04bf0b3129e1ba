from datetime import timedelta

from fleets.gateways.sites import Registration, ReplicaState
from runs.models import Deployment, Run, Service

SCALING = {"metric": "rps", "target": 2}


def test_replicas_are_replaced_one_by_one_and_the_next_waits_for_the_drain(web, api):
    web.serve(replicas=2)
    use = web.use(1)
    web.apply("v2", replicas=2)
    web.start()
    assert web.state() == {0: (0, "in"), 1: (0, "in"), 2: (1, "running")}
    web.come_up()
    assert web.state() == {0: (0, "in"), 1: (0, "terminating"), 2: (1, "in")}
    use.delete()
    web.work()
    assert web.state() == {0: (0, "in"), 1: (1, "provisioning"), 2: (1, "in")}
    web.come_up()
    assert web.state() == {1: (1, "in"), 2: (1, "in")}
    assert api.events().count("Deployment 1 is rolled out") == 1


def test_replicas_that_did_not_change_only_take_the_new_number(web):
    groups = [{"name": name, "replicas": 1, "commands": ["v1"]} for name in "ab"]
    web.serve(groups=groups)
    web.serve(groups=[groups[0], groups[1] | {"commands": ["v2"]}], priority=5)
    assert web.state() == {0: (1, "in"), 2: (1, "in")}


def test_a_version_that_crashes_halts_while_the_old_one_serves_and_is_kept_whole(web, api):
    web.serve(replicas=2, retry=True)
    web.apply("bad", replicas=2, retry=True)
    web.crash(2, exit_status=3)
    web.work(hours=2)
    said = "ollout of deployment 1 halted: replica 2 exited with status 3"
    assert (web.state(), web.get()["status_message"]) == ({0: (0, "in"), 1: (0, "in")}, f"running: r{said}")
    assert api.events().count(f"R{said}") == 1

    web.crash(0)
    web.work(seconds=16)
    web.come_up()
    assert web.state() == {0: (0, "in"), 1: (0, "in")}
    assert "v1" in web.jobs().get(replica_num=0).spec["commands"][-1]

    web.serve("v2", replicas=2, retry=True)
    web.come_up()
    assert (set(web.state().values()), web.get()["status_message"]) == ({(2, "in")}, "running")


def test_a_version_that_never_gets_ready_halts_too(web, settings):
    settings.ROLLOUT_TIME_LIMIT = timedelta(minutes=5)
    web.serve()
    web.apply("slow")
    web.start()
    web.probe(1, -20)
    assert web.state() == {0: (0, "in"), 1: (1, "running")}
    web.work(minutes=5)
    assert web.state() == {0: (0, "in")}
    assert web.get()["status_message"].endswith("It was not ready in time. Its probe got 500.")


def test_a_rollout_without_room_for_its_extra_replica_says_so(web):
    web.serve(resources={"cpu": 16})
    web.apply("v2", resources={"cpu": 16})
    web.work(days=1)
    assert web.state() == {0: (0, "in"), 1: (1, "submitted")}
    assert web.get()["status_message"].startswith("running: rollout of deployment 1 waits for room: All")


def test_an_old_replica_that_dies_in_a_rollout_does_not_end_the_service(web):
    web.serve()
    web.apply("v2")
    web.crash(0)
    web.come_up()
    assert web.state() == {1: (1, "in")}


def test_a_rollback_returns_to_the_last_version_that_worked(web, api):
    def roll_back(**fields):
        run = api.post("runs/rollback", {"run_name": "web", **fields})
        web.work()
        web.come_up()
        return run["run_spec"]["configuration"]["commands"], list(web.state().values())

    web.serve()
    assert "no earlier deployment" in api.refused("runs/rollback", {"run_name": "web"}).message
    web.apply("bad")
    web.crash(1)
    first = web.jobs().get(replica_num=0).id
    assert roll_back() == (["v1"], [(2, "in")])
    assert web.jobs().get(replica_num=0).id == first

    web.apply("worse")
    web.crash(1)
    web.serve("v2")
    assert roll_back() == (["v1"], [(5, "in")])
    assert roll_back(deployment_num=4) == (["v2"], [(6, "in")])
    assert (
        "0 to 6, and no 9" in api.refused("runs/rollback", {"run_name": "web", "deployment_num": 9}).message
    )
    listed = api.post("runs/list_deployments", {"run_name": "web"})
    assert [it["deployment_num"] for it in listed if not it["completed"]] == [3, 1]


def test_the_admin_lists_deployments_and_rolls_back(web, admin, client):
    web.serve()
    web.serve("v2")
    client.force_login(admin)
    run = Run.objects.get()
    assert "Roll back" in client.get(f"/admin/runs/run/{run.id}/change/").text
    for page, row, command in (("run", run, "v1"), ("deployment", Deployment.objects.get(num=1), "v2")):
        form = {"action": "roll_back", "_selected_action": row.id}
        assert "one by one" in client.post(f"/admin/runs/{page}/", form).text
        client.post(f"/admin/runs/{page}/", form | {"confirmed": "yes"})
        assert web.get()["run_spec"]["configuration"]["commands"] == [command]


def test_what_a_rollout_cannot_change_is_refused_by_name(web, api):
    web.serve()
    update = {"plan": {"run_spec": web.spec(auth=False)}, "force": True}
    assert "'auth' cannot change" in api.refused("runs/apply", update).message


def test_a_new_group_that_crashes_halts_and_an_unchanged_one_that_does_is_only_retried(web):
    old, new = ({"name": name, "replicas": 1, "commands": ["v1"]} for name in "ab")
    web.serve(groups=[old], retry=True)
    web.apply(groups=[old, new], retry=True)
    web.crash(0)
    assert web.state() == {1: (1, "provisioning")}
    web.work(seconds=16)
    web.crash(1)
    web.come_up()
    assert web.state() == {0: (0, "in")}
    assert "halted" in web.get()["status_message"]


def test_a_bad_version_falls_back_on_the_last_good_one_even_if_no_replica_of_that_is_left(web):
    fields = {"replicas": "0..1", "scaling": SCALING | {"scale_down_delay": 0}}
    web.apply(**fields)
    web.load(1)
    web.come_up()
    web.work(minutes=2)
    web.apply("bad", **fields)
    assert (web.state(), web.get()["status"]) == ({}, "pending")
    web.load(1)
    web.crash(0)
    web.come_up()
    assert (list(web.state().values()), "halted" in web.get()["status_message"]) == ([(0, "in")], True)


def test_a_blip_at_the_gateway_stops_no_old_replica(web, monkeypatch):
    web.serve(replicas=2)
    web.apply("v2", replicas=2)
    Service.objects.update(is_on_gateway=True)
    joining = {job.id: Registration(ReplicaState.JOINING) for job in web.jobs()}
    monkeypatch.setattr("runs.services.registration.load_registrations", lambda _: joining)
    monkeypatch.setattr("runs.services.registration.set_replicas", lambda *_: None)
    web.work()
    assert web.state() == {0: (0, "in"), 1: (0, "in"), 2: (1, "provisioning")}


def test_neither_the_order_of_variables_nor_a_new_setting_replaces_a_replica(web, settings):
    web.serve(env={"LONGER_NAME": "1", "A": "2"})
    settings.DEFAULT_IMAGE = "another"
    web.work()
    assert (web.state(), web.jobs().count()) == ({0: (0, "in")}, 1)


def test_a_renamed_group_takes_over_the_load_before_the_old_one_goes(web):
    group = {"replicas": "1..4", "scaling": SCALING, "commands": ["v1"]}
    web.serve(groups=[group | {"name": "old", "replicas": "2..4"}])
    web.load(240)
    web.apply(groups=[group | {"name": "new"}])
    assert sorted(web.state().values()) == [(0, "in")] * 2 + [(1, "provisioning")] * 2


def test_an_older_client_can_update_a_service_with_groups(web, api):
    groups = [{"replicas": 1, "commands": ["v1"]}]
    web.serve(groups=groups)
    older = {"headers": {"X-API-VERSION": "0.20.7"}}
    seen = api.post("runs/get", {"run_name": "web"}, **older)
    seen["run_spec"]["configuration"]["resources"]["gpu"] = None  # As that client sends it back.
    api.post(
        "runs/apply",
        {"plan": {"run_spec": web.spec(groups=groups, priority=1), "current_resource": seen}},
        **older,
    )
