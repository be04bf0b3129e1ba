from datetime import timedelta

import pytest
from django.db.models.functions import Now

from fleets.gateways.sites import SiteState
from fleets.models import Allocation
from runs.models import Proxy, Service
from tests.support.api import latest

IN = (0, "in")
SCALING = {"metric": "rps", "target": 2, "scale_up_delay": "1m", "scale_down_delay": "5m"}


def test_a_replica_is_registered_once_every_probe_has_passed_often_enough(web):
    web.apply(probes=[{"type": "http", "ready_after": 2}, {"type": "http", "url": "/b"}], model="llama")
    web.start()
    assert web.jobs().get().probe_due_at is not None
    for streaks in [(1, 1), (2, -1)]:
        web.probe(0, *streaks)
        assert web.state() == {0: (0, "running")}
    web.probe(0, 2, 1)
    run = web.get()
    assert (web.state(), latest(run)["probes"]) == ({0: IN}, [{"success_streak": 2}, {"success_streak": 1}])
    assert run["service"]["url"] == "/proxy/services/main/web/"
    assert run["service"]["model"] == {
        "name": "llama",
        "base_url": "/proxy/services/main/web/v1",
        "type": "chat",
    }


def test_a_registered_replica_that_keeps_failing_its_probe_is_replaced_without_retry(web):
    web.serve(replicas=2, probes=[{"type": "http"}])
    web.probe(0, -2)
    assert web.state() == {0: IN, 1: IN}
    web.probe(0, -3)
    assert web.state() == {1: IN, 2: (0, "provisioning")}
    assert latest(web.get())["error"] == "Its probe got 500."


def test_a_replica_is_stopped_only_once_every_live_proxy_has_let_go(web):
    web.serve(replicas=2)
    careful, dying = web.use(1), web.use(1)
    web.apply(replicas=1)
    assert (web.state()[1], web.jobs().get(replica_num=1).allocation.desired) == ((1, "terminating"), "run")
    careful.delete()
    web.work()
    assert 1 in web.state()
    Proxy.objects.filter(id=dying.proxy_id).update(seen_at=Now() - timedelta(minutes=1))
    web.work()
    assert (web.state(), latest(web.get(), 1)["termination_reason"]) == ({0: (1, "in")}, "scaled_down")


def test_a_stop_drains_up_to_a_limit_and_an_abort_kills_at_once(web, api):
    for abort, desired, seconds in ((False, "run", 300), (True, "kill", 10)):
        web.serve()
        web.use(0)
        api.stop(web.get(), abort=abort)
        web.work()
        web.work(seconds=seconds - 5)
        job = web.jobs().get()
        assert (job.status, job.allocation.desired) == ("terminating", desired)
        web.work(seconds=6)
        assert web.get()["status"] == "terminated"


def test_one_failed_replica_ends_the_service_unless_retry_covers_it(web):
    web.serve(replicas=2, retry=True)
    web.crash(1)
    web.work(seconds=10)
    assert (web.state(), web.get()["status_message"]) == ({0: IN}, "running: a replica waits for its retry")
    web.work(seconds=6)
    web.come_up()
    assert (web.state(), latest(web.get(), 1)["submission_num"]) == ({0: IN, 1: IN}, 1)
    web.crash(1)
    web.crash(0)
    assert (web.get()["status"], web.get()["fleet"]) == ("pending", None)
    web.work(seconds=16)
    assert list(web.state()) == [0]  # The other has crashed twice, and waits for longer.

    web.api.stop(web.get())
    web.work()
    web.serve(replicas=2)
    web.crash(1, exit_status=7)
    assert web.get()["status_message"] == "failed: replica 1 exited with status 7"


def test_a_first_replica_without_room_is_the_cause_shown_for_the_run(web):
    web.apply(replicas=2, resources={"cpu": 12})
    run = web.get()
    assert run["latest_job_submission"]["termination_reason"] == "failed_to_start_due_to_no_capacity"
    assert run["status_message"].startswith("failed: replica 1 ended with failed_to_start_due_to_no_capacity")


def test_a_scale_up_without_room_waits_for_it_and_never_ends_the_service(web, estate):
    web.serve(resources={"cpu": 12})
    web.apply(resources={"cpu": 12}, replicas=2)
    web.work(days=30)
    assert web.get()["status_message"] == "running: a replica waits for room: All matching instances are busy"
    estate.add_host("other", cpus=12, docker=True)
    web.work()
    assert web.state()[1] == (1, "submitted")  # It stays in the first replica's fleet.
    estate.add_host(cpus=12, docker=True)
    web.work()
    web.come_up()
    assert (web.state(), web.get()["status_message"]) == ({0: (1, "in"), 1: (1, "in")}, "running")


def test_replicas_go_to_a_fleet_that_can_hold_them_all(bare, estate):
    estate.add_host("cheap", docker=True)
    estate.add_host("roomy", blocks=2, price=5, docker=True)
    bare.apply(replicas=2)
    assert (bare.get()["fleet"]["name"], len(bare.state())) == ("roomy", 2)


def test_processes_on_one_host_never_share_a_port(bare, estate):
    estate.add_host(blocks=4)
    bare.serve()
    bare.apply(replicas=2)
    assert "Port 8000 is taken on rack-0" in bare.get()["status_message"]
    bare.apply("serve $DSTACKD_PORT", replicas=2)
    for _ in range(2):
        bare.come_up()
    held = Allocation.objects.filter(released_at=None)
    assert (set(bare.state().values()), len({each.port for each in held})) == ({(2, "in")}, 2)


def test_the_autoscaler_follows_requests_after_its_delays_and_reuses_numbers(web):
    web.serve(replicas="1..3", scaling=SCALING)
    web.load(6000, seconds=30)
    assert len(web.state()) == 1
    web.work(seconds=31)
    web.come_up()
    assert web.state() == {0: IN, 1: IN, 2: IN}
    web.load(121, minutes=4)
    assert len(web.state()) == 3
    web.load(121, seconds=61)
    assert web.state() == {0: IN, 1: IN}
    web.load(241, seconds=61)
    assert (list(web.state()), latest(web.get(), 2)["submission_num"]) == ([0, 1, 2], 1)


def test_a_service_at_zero_is_pending_and_wakes_at_once(web):
    web.apply(replicas="0..2", scaling=SCALING | {"scale_down_delay": 0})
    assert (web.get()["status"], web.state()) == ("pending", {})
    web.load(1)
    web.load(0, seconds=90)  # The request still waits.
    web.come_up()
    assert (web.get()["status"], web.state()) == ("running", {0: IN})
    web.work(seconds=61)
    assert (web.get()["status"], web.get()["fleet"], web.state()) == ("pending", None, {})


def test_each_group_has_its_own_count_commands_and_resources(web, api, estate):
    groups = [
        {"name": "big", "replicas": 1, "commands": ["large"], "resources": {"cpu": 8}, "image": "big"},
        {"name": "small", "replicas": 2, "commands": ["little"]},
    ]
    plan = api.post("runs/get_plan", {"run_spec": web.spec(groups=groups)})
    assert [part["offers"][0]["blocks"] for part in plan["job_plans"]] == [2, 1]
    web.serve(groups=groups)
    specs = [job["job_spec"] for job in web.get()["jobs"]]
    assert [(it["replica_group"], it["job_name"], it["image_name"] == "big") for it in specs] == [
        ("big", "web-0-0", True),
        ("small", "web-0-1", False),
        ("small", "web-0-2", False),
    ]
    assert "little" in specs[2]["commands"][-1]
    web.apply(groups=groups[:1])
    assert web.state() == {0: (1, "in")}


def test_a_scheduled_service_waits_for_its_trigger_and_returns_to_it(web):
    web.apply(schedule={"cron": "0 0 1 1 *"}, replicas=2)
    assert (web.get()["status"], web.state()) == ("pending", {})
    for _ in range(2):
        web.work(days=366)
        web.come_up()
        assert web.state() == {0: IN, 1: IN}
        web.crash(0)
        assert (web.get()["status"], web.state(), bool(web.get()["next_triggered_at"])) == (
            "pending",
            {},
            True,
        )


REFUSALS = {
    "cannot scale to zero": {"replicas": "0..1", "scaling": SCALING, "schedule": {"cron": "0 0 * * *"}},
    "never have a replica": {"replicas": 0},
    "`router`": {"groups": [{"replicas": 1, "commands": ["a"], "router": {}}]},
    "secret": {
        "groups": [{"replicas": 1, "commands": ["a"]}, {"replicas": 1, "commands": ["${{ secrets.a }}"]}]
    },
    "HTTP does not allow": {"probes": [{"type": "http", "headers": [{"name": "A", "value": "b\r\nC: d"}]}]},
    "cannot use `secrets`": {"probes": [{"type": "http", "url": "/${{ secrets.key }}"}]},
    "`chat_template`": {"model": {"format": "tgi", "name": "a"}},
    "gateway": {"gateway": True},
}


@pytest.mark.parametrize(("cause", "fields"), REFUSALS.items(), ids=REFUSALS.keys())
def test_a_service_that_cannot_work_is_refused(bare, api, cause, fields):
    assert cause in api.refused("runs/get_plan", {"run_spec": bare.spec(**fields)}).message


def test_replicas_launch_their_instances_and_one_that_never_comes_up_ends_nothing(sky, bare, cloud, settings):
    settings.BOOT_TIME_LIMIT, settings.AUTOCREATE_FLEETS, bare.estate = timedelta(seconds=20), True, sky
    bare.apply(replicas=2)
    sky.boot()
    bare.come_up()
    assert (bare.state(), len(sky.api.post("fleets/list"))) == ({0: IN, 1: IN}, 1)
    bare.apply(replicas=3)
    sky.work(seconds=45, every=5)
    sky.boot()
    bare.come_up()
    assert (set(bare.state().values()), len(cloud.machines()), len(cloud.vms)) == ({(1, "in")}, 3, 4)


def test_nothing_scales_down_until_a_whole_window_has_been_counted(web, estate):
    fields = {"replicas": "0..4", "scaling": SCALING | {"scale_down_delay": 0}}
    web.serve(replicas=3)
    web.apply(**fields)
    web.work(seconds=50)
    assert len(web.state()) == 3
    web.load(360, seconds=20)
    estate.skip(minutes=10)  # The server was down.
    web.work(seconds=50)
    assert len(web.state()) == 3
    web.work(seconds=20)
    assert web.state() == {}


def test_retries_and_deployments_do_not_put_off_a_scaling(web):
    fields = {"replicas": "1..2", "scaling": SCALING, "retry": True}
    web.serve(**fields)
    web.crash(0)
    web.work(seconds=50)
    web.serve("v2", **fields)
    web.load(240, seconds=11)
    assert len(web.state()) == 2


def test_groups_go_to_the_fleet_that_suits_them_all(bare, estate):
    estate.add_host("cheap", blocks=4, docker=True)
    estate.add_host("mixed", blocks=2, gpus=2, price=9, docker=True)
    groups = [{"replicas": 1, "commands": ["a"], "resources": resources} for resources in ({}, {"gpu": 1})]
    bare.apply(groups=groups)
    assert (bare.get()["fleet"]["name"], len(bare.state())) == ("mixed", 2)


def test_a_replica_that_stays_unready_says_so_until_the_service_is_stopped(web, api):
    web.apply()
    web.start()
    web.probe(0, -9)
    web.work(minutes=5)
    assert web.get()["status_message"] == "running: replica 0 is not ready. Its probe got 500."
    api.stop(web.get())
    web.work()
    assert web.get()["status_message"] == "terminated"


def test_a_replica_is_replaced_even_if_the_only_other_is_done(web):
    web.serve(replicas=2, probes=[{"type": "http"}])
    web.crash(0, exit_status=0)
    web.probe(1, -3)
    assert list(web.state().values()) == [(0, "provisioning")]


def test_a_gateway_that_is_deleted_in_the_middle_of_a_pass_is_still_the_replicas_reason(web, monkeypatch):
    web.serve()
    Service.objects.update(is_on_gateway=True)
    deleted = SiteState("Gateway 'main' was deleted.", is_counted=False)
    monkeypatch.setattr("runs.services.reconciler.load_site", lambda *_, **__: deleted)
    web.work(minutes=1)
    assert web.get()["latest_job_submission"]["termination_reason"] == "gateway_error"


def test_a_gateway_out_of_reach_scales_nothing_down_and_a_deleted_one_ends_the_service(web, monkeypatch):
    web.serve(replicas=2)
    web.apply(replicas="0..2", scaling=SCALING)
    Service.objects.update(is_on_gateway=True)
    site = [SiteState(None, is_counted=False)]
    monkeypatch.setattr("runs.services.reconciler.load_site", lambda *_, **__: site[0])
    monkeypatch.setattr("runs.services.registration.set_replicas", lambda *_: None)
    web.work(minutes=30)
    assert len(web.state()) == 2
    site[0] = SiteState(None, is_counted=True)
    web.work(minutes=2)
    assert (web.get()["status"], web.state()) == ("pending", {})
    site[0] = SiteState("Gateway 'main' was deleted.", is_counted=False)
    web.work()
    assert web.get()["status_message"] == "failed: gateway 'main' was deleted."
