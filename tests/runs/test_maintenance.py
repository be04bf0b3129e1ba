from uuid import uuid4

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from dstackd.core.models import Project
from dstackd.usage.overview import Level, load_overview
from fleets.link.reports import Ended
from fleets.local import join_local_fleet
from fleets.models import Instance
from runs.models import Run
from tests.support.api import latest
from tests.support.browser import MARKUP, Console, list_url, row_url, text_of

PREEMPTIBLE = {"tags": {"dstackd-preemptible": "true"}}
DRAINED = "Instance is drained: no job is left on it"
FULL_DISK = "Cannot prepare the job on its host: No space left on device."


def ids(*hosts, **fields):
    return {"ids": [str(host.id) for host in hosts], **fields}


def cordon(api, *hosts, action="cordon", reason="New driver", **fields):
    api.post(f"instances/{action}", ids(*hosts, reason=reason, **fields))


def states(api):
    return {row["name"]: row["state"] for row in api.post("instances/list_cordoned")}


def preview(api, *hosts, **fields):
    moves = api.post("instances/preview_drain", ids(*hosts, **fields))
    return [(move["run_name"], move["action"], move["has_room"]) for move in moves]


def started(api, estate, name, **fields):
    estate.start(run := api.submit(name=name, **fields))
    return run


# Cordons.


def test_a_cordoned_host_keeps_its_jobs_and_gets_no_new_one_until_it_is_uncordoned(api, estate):
    host = estate.add_host(blocks=2)
    old = started(api, estate, "old", **PREEMPTIBLE)
    for _ in range(2):
        cordon(api, host)
    new = api.submit(retry=True)
    estate.skip(minutes=1)
    assert (api.get(old)["status"], api.get(new)["status"]) == ("running", "submitted")
    assert "rack-0 is cordoned: New driver" in api.get(new)["status_message"]
    shown = api.post("instances/get", {"id": str(host.id)})
    assert (shown["status"], shown["unreachable"], shown["health_status"]) == ("busy", False, "healthy")
    assert shown["region"] == "Cordoned: New driver."

    api.post("instances/uncordon", ids(host))
    estate.settle()
    assert (api.get(new)["status"], states(api)) == ("provisioning", {})
    assert [event for event in api.events() if "cordoned" in event] == [
        "Instance is cordoned: New driver",
        "Instance is uncordoned",
    ]


def test_bad_input_is_refused_by_name_and_cordons_nothing(api, api_as, estate):
    host, held, leaving = (estate.add_host() for _ in range(3))
    Instance.objects.filter(id=held.id).update(held_for=uuid4())
    api.post("fleets/delete_instances", {"name": "rack", "instance_nums": [2]})
    unknown = Instance(id=uuid4())
    for other, reason, cause in [
        (host, " \n", "Give a reason"),
        (host, "x" * 201, "1 to 200 characters"),
        (unknown, "x", f"'{unknown.id}' does not exist"),
        (held, "x", "'rack-1' is held"),
        (leaving, "x", "'rack-2' is being terminated"),
    ]:
        assert cause in api.refused("instances/drain", ids(host, other, reason=reason)).message
    local = join_local_fleet(estate.project, uuid4(), blocks=1)
    api_as("ann", "admin").refused("instances/cordon", ids(local, reason="x"), status=403)
    assert states(api) == {}


def test_a_cloud_fleet_makes_up_for_a_cordoned_instance_and_retires_it_only_after_its_idle_time(sky, api):
    sky.apply(nodes="1..2", idle_duration="1h")
    sky.boot()
    (first,) = sky.instances()
    Instance.objects.update(idle_since=sky.now.replace(year=2020))  # Only the minimum has kept it.
    cordon(api, first)
    sky.work(seconds=40)
    sky.boot()
    assert sky.statuses() == ["idle", "idle"]

    cordon(api, second := sky.instances()[1])
    sky.work(seconds=80, every=40)
    assert len(sky.instances()) == 2  # The maximum.

    api.post("instances/uncordon", ids(second))
    sky.jump(hours=2)
    assert [row.termination_reason for row in sky.instances()] == ["idle_timeout", ""]


# Drains. The estate delivers no nudge, so the sweeps find them, as after a restart.


def test_a_drain_requeues_what_is_preemptible_and_lets_the_rest_end(admin, api, estate):
    host = estate.add_host(blocks=2)
    moved, kept = started(api, estate, "moved", **PREEMPTIBLE), started(api, estate, "kept")
    estate.add_host()
    cordon(api, host, action="drain")
    estate.settle()
    assert [estate.allocation(run).desired for run in (moved, kept)] == ["stop", "run"]
    assert "'rack-0' is drained: New driver" in latest(api.get(moved))["termination_reason_message"]
    assert api.get(moved)["status_message"] == "requeuing: instance 'rack-0' is drained: New driver"
    console = Console(admin)
    for url in ("/admin/", row_url(Run.objects.get(name="moved"))):
        assert "back to the queue once its jobs have stopped" in text_of(console.get(url))

    estate.end(moved, ending="stopped", exit_status=143)
    estate.start(moved)
    assert (api.get(moved)["status"], estate.allocation(moved).instance.name) == ("running", "rack-1")
    assert (states(api), DRAINED in api.events()) == ({"rack-0": "draining"}, False)

    estate.end(kept)
    assert api.get(kept)["status"] == "done"
    assert (states(api), api.events().count(DRAINED)) == ({"rack-0": "drained"}, 1)


def test_the_operator_may_requeue_the_rest_which_waits_for_room_without_retry(api, estate):
    host = estate.add_host()
    run = started(api, estate, "kept")
    cordon(api, host, action="drain")
    cordon(api, host, action="drain", requeue_all=True)
    estate.end(run, ending="stopped", exit_status=143)
    estate.skip(days=1)
    assert api.get(run)["status"] == "submitted"
    api.post("instances/uncordon", ids(host))
    estate.start(run)
    assert api.get(run)["status"] == "running"


def test_a_run_that_ends_or_is_stopped_as_its_host_is_drained_stays_ended(api, estate):
    host = estate.add_host(blocks=2)
    done, stopped = started(api, estate, "done"), started(api, estate, "stopped")
    estate.report(done, 0, Ended, ending="exited", started=True, exit_status=0, message="")
    api.stop(stopped)
    cordon(api, host, action="drain", requeue_all=True)
    estate.end(stopped, ending="stopped", exit_status=143)
    assert [api.get(run)["status"] for run in (done, stopped)] == ["done", "terminated"]


def test_an_empty_host_is_drained_at_once(api, estate):
    host = estate.add_host()
    for _ in range(2):
        cordon(api, host, action="drain")
    assert (states(api), api.events().count(DRAINED)) == ({"rack-0": "drained"}, 1)


def test_the_preview_shares_out_the_room_by_priority_and_writes_nothing(api, estate):
    host = estate.add_host(blocks=4)
    started(api, estate, "low", **PREEMPTIBLE)
    started(api, estate, "mid", priority=5, **PREEMPTIBLE)
    started(api, estate, "high", priority=9)
    api.stop(started(api, estate, "over"))
    estate.settle()
    estate.add_host()

    with CaptureQueriesContext(connection) as queries:
        usual, of_all = preview(api, host), preview(api, host, requeue_all=True)

    ending = ("over", "ending", None)
    assert usual == [("high", "stay", None), ("mid", "requeue", True), ("low", "requeue", False), ending]
    assert of_all == [("high", "requeue", True), ("mid", "requeue", False), ("low", "requeue", False), ending]
    statements = [it["sql"].lstrip("( ") for it in queries if "core_token" not in it["sql"]]
    assert {statement.split()[0] for statement in statements} == {"SELECT"}


def test_a_task_of_two_nodes_moves_whole_and_may_take_its_other_host_again(api, estate):
    first, _ = estate.add_host(cluster=True), estate.add_host()
    run = started(api, estate, "pair", nodes=2, **PREEMPTIBLE)
    assert preview(api, first) == [("pair", "requeue", False)]
    estate.add_host()
    assert preview(api, first) == [("pair", "requeue", True)]

    cordon(api, first, action="drain")
    for job in (0, 1):
        estate.end(run, job, ending="stopped", exit_status=143)
    assert {estate.allocation(run, job).instance.name for job in (0, 1)} == {"rack-1", "rack-2"}


# The admin.


def test_the_admin_previews_drains_shows_and_uncordons(admin, api, estate):
    console, host = Console(admin), estate.add_host(gpus=4, blocks=4)
    run = started(api, estate, "fit", resources={"gpu": 1})
    estate.add_host(gpus=1)

    dialog = text_of(console.act("drain", host))
    assert ("runs to its end" in dialog, "On rack-1" in dialog, states(api)) == (True, True, {})

    console.act("cordon", host, reason=MARKUP)
    assert states(api) == {"rack-0": "cordoned"}
    for url in (list_url(Instance), row_url(host), row_url(host.fleet), "/admin/"):
        assert console.shows_markup_as_text(url)
    assert load_overview(Project.objects.all()).total == Level(busy=1, idle=1, cordoned=3)

    console.act("drain", host, reason="New driver", requeue_all="on")
    estate.settle()
    assert estate.allocation(run).desired == "stop"
    assert '<span class="badge">draining</span>' in console.read(host.fleet)

    console.act("uncordon", host)
    assert states(api) == {}


# Hosts that the server cordons.


@pytest.fixture
def fail(api_as, estate):
    """Has a job of each of these users fail to start on a host."""
    users = {name: api_as(name, "user") for name in ("ann", "bob")}

    def fail(host, names, message=FULL_DISK):
        for name in names.split():
            run = users[name].submit(instances=[host.name])
            estate.settle()
            estate.report(
                run, 0, Ended, ending="failed_to_start", started=False, exit_status=None, message=message
            )
            estate.settle()

    return fail


def test_a_host_that_fails_different_users_is_cordoned_and_starts_afresh_once_uncordoned(api, estate, fail):
    host, _ = estate.add_host(), estate.add_host()
    fail(host, "ann bob")
    assert states(api) == {}
    fail(host, "ann")
    assert states(api) == {"rack-0": "cordoned"}
    assert (
        f"Instance is cordoned by the server: 3 jobs of 2 users failed to start. {FULL_DISK}" in api.events()
    )

    api.post("instances/uncordon", ids(host))
    fail(host, "bob")
    assert states(api) == {}


def test_one_users_failures_own_faults_and_those_before_a_start_or_long_ago_cordon_nothing(api, estate, fail):
    host, _ = estate.add_host(), estate.add_host()
    fail(host, "ann ann ann")
    fail(host, "bob", "The job has no command.")
    estate.end(api.submit(instances=[host.name]), exit_status=1)
    fail(host, "bob ann")
    estate.skip(minutes=61)
    fail(host, "bob")
    assert states(api) == {}


def test_a_cause_that_hosts_share_does_not_cordon_their_fleet(api, estate, fail):
    first, second, _ = (estate.add_host() for _ in range(3))
    fail(first, "ann bob ann")
    fail(second, "ann bob ann bob")
    assert states(api) == {"rack-0": "cordoned"}
    (event,) = [event for event in api.events() if event.startswith("Instance is not cordoned")]
    assert "1 of 3 hosts cordoned already" in event
    assert FULL_DISK in event
