from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from datetime import timedelta
from random import Random

import pytest
from django.db import IntegrityError, connection, transaction
from django.test.utils import CaptureQueriesContext

from dstackd.core.changes import Conflict
from fleets.link.reports import Ended
from fleets.models import Allocation, BlockClaim, Instance
from runs.lanes import UNFILED
from runs.models import Job
from runs.queue import load_head
from runs.reconciler import reconcile_run
from tests.support.api import latest, task
from tests.support.passes import schedule_project

QUEUED = {"on_events": ["no-capacity"], "duration": "30d"}


def placed_names():
    return list(Job.objects.filter(status="provisioning").values_list("run__name", flat=True))


def test_without_retry_a_run_that_finds_no_room_fails_and_says_why(api, estate):
    estate.add_host()
    _, second = api.submit(), api.submit()
    estate.settle()

    job = latest(api.get(second))
    assert (api.get(second)["status"], job["status_message"]) == ("failed", "no capacity")
    assert (
        job["termination_reason_message"] == "All matching instances are busy. Set `retry` to wait for room."
    )


def test_each_freed_block_goes_to_the_oldest_run_of_the_highest_priority(api, estate):
    estate.add_host()
    holder = api.submit(name="holder")
    estate.settle()
    priorities = {"low-old": 50, "high-old": 51, "low-new": 50, "high-new": 51}
    runs = {
        name: api.submit(name=name, priority=priority, retry=QUEUED) for name, priority in priorities.items()
    }

    order = []
    for _ in runs:
        estate.end(holder)
        order += placed_names()
        holder = runs[order[-1]]
    assert order == ["high-old", "high-new", "low-old", "low-new"]


def test_a_run_that_waits_a_week_keeps_one_submission_and_shows_why(api, estate):
    runs = [api.submit(retry=QUEUED) for _ in range(3)]
    estate.skip(days=7)
    assert [api.get(run)["status_message"] for run in runs] == [
        f"waiting: the project has no fleet (place {place} of 3 in the queue)" for place in (1, 2, 3)
    ]

    estate.add_host()
    estate.settle()
    assert [api.get(run)["status_message"] for run in runs] == ["provisioning"] + [
        f"waiting: all matching instances are busy (place {place} of 2 in the queue)" for place in (1, 2)
    ]
    assert Job.objects.count() == 3


def test_a_run_out_of_time_fails_however_deep_in_the_queue(api, estate):
    for _ in range(5):
        api.submit(retry=QUEUED, priority=9)
    hasty = api.submit(retry={"duration": "1m"})
    estate.skip(minutes=1)
    assert api.get(hasty)["termination_reason"] == "retry_limit_exceeded"


def test_a_run_whose_time_ran_out_while_the_server_was_down_still_gets_its_try(api, estate):
    estate.add_host()
    api.submit(name="patient", retry={"duration": "1m"})
    estate.skip(hours=5)
    assert placed_names() == ["patient"]


def test_a_pass_loads_only_the_head_of_each_shape(api, estate):
    for cpus in (2, 4):
        for _ in range(6):
            api.submit(retry=QUEUED, resources={"cpu": cpus})
    assert len(load_head(estate.project.id, room=1, now=estate.now)) == 4


def test_the_index_gives_the_same_head_as_a_look_at_every_job(api, api_as, estate):
    def heads():
        loaded = (load_head(estate.project.id, room=room, now=later) for room in (0, 2))
        return [list(map(astuple, head)) for head in loaded]

    dice, users = Random(1), [api, api_as("ann", "user")]
    for _ in range(30):
        fields = {"priority": dice.choice([0, 0, 5]), "max_duration": dice.choice([None, "1h"])}
        dice.choice(users).submit(retry={"duration": dice.choice(["1m", "1d", "1d"])}, **fields)
    estate.settle()
    api.submit(retry=QUEUED)
    later = estate.now + timedelta(minutes=2)
    indexed = heads()
    Job.objects.update(turn=UNFILED)
    assert indexed == heads()
    assert len(indexed[0]) < len(indexed[1]) < 31


def test_a_run_deep_in_the_queue_comes_forward_with_a_higher_priority(api, estate):
    estate.add_host()
    first, *_ = [api.submit(name=f"run-{number}", retry=QUEUED) for number in range(8)]
    estate.start(first)
    api.post("runs/set_priority", {"run_name": "run-7", "priority": 1})
    estate.end(first)
    assert placed_names() == ["run-7"]


def test_a_pass_makes_as_many_queries_for_forty_jobs_as_for_four(api, estate):
    def queries_for(count):
        for _ in range(count // 2):
            estate.add_host()
        for _ in range(count):
            api.submit(retry=QUEUED)
        with CaptureQueriesContext(connection) as queries:
            schedule_project(estate.project.id, now=estate.now)
        return len(queries)

    assert queries_for(4) == queries_for(40)


def test_a_run_for_a_fleet_with_room_is_seated_before_the_tenants_of_a_full_one_are_read(api, estate):
    estate.add_host("full")
    estate.add_host("spare")
    api.submit(fleets=["full"])
    estate.settle()
    queued, apart = api.submit(fleets=["full"], retry=QUEUED), api.submit(fleets=["spare"])
    with CaptureQueriesContext(connection) as queries:
        schedule_project(estate.project.id, now=estate.now)

    def position(words):
        return next(index for index, query in enumerate(queries) if words in query["sql"])

    assert position('INSERT INTO "fleets_blockclaim"') < position('"goes_on"')
    assert latest(api.get(apart))["status"] == "provisioning"
    assert api.get(queued)["status_message"] == "waiting: all matching instances are busy"


def test_only_global_admins_use_the_local_fleet_and_only_from_its_project(api, api_as, estate):
    estate.add_host("local", blocks=4)
    api.post("/api/projects/create", {"project_name": "other"})
    api.using(project="other").submit()
    api_as("lead", "admin").submit()
    api.submit(name="by-admin")
    estate.settle()
    assert placed_names() == ["by-admin"]


def test_nobody_gets_onto_the_local_fleet_by_updating_a_global_admins_service(api, api_as, estate):
    def update(caller, *commands, **fields):
        spec = task(*commands, name="web", type="service", port=80, **fields)
        plan = {"run_spec": spec | {"ssh_key_pub": run["run_spec"]["ssh_key_pub"]}}
        return caller.request("runs/apply", {"plan": plan, "force": True})

    run, lead = api.submit("serve", name="web", type="service", port=80), api_as("lead", "admin")
    assert update(lead, "serve --fast").status == 200

    estate.add_host("local", blocks=4)
    assert b"only global admins can change 'commands'" in update(lead, "id").content
    assert update(lead, "serve --fast", replicas=2).status == update(api, "id").status == 200

    def roll_back(caller, num):
        return caller.request("runs/rollback", {"run_name": "web", "deployment_num": num})

    assert b"only global admins can change 'commands'" in roll_back(lead, 1).content  # Their own commands.
    assert update(lead, "id", replicas=3).status == 200  # Deployment 4 only scales the admin's.
    assert [roll_back(lead, 0).status, roll_back(lead, 4).status, roll_back(api, 1).status] == [200] * 3


@pytest.mark.parametrize("column", ["spec", "demand"])
def test_an_unreadable_job_fails_alone_and_leaves_its_seat_to_the_next(api, estate, column):
    estate.add_host()
    broken = api.submit(priority=9, resources={"cpu": "1.."})
    api.submit(name="healthy")
    Job.objects.filter(run_id=broken["id"]).update(**{column: {"unreadable": True}})
    estate.settle()
    assert (Job.objects.get(run_id=broken["id"]).reason, placed_names()) == ("executor_error", ["healthy"])


RIVALS = {
    "another pass": lambda api, estate, run: schedule_project(estate.project.id, now=estate.now),
    "a stop": lambda api, estate, run: api.stop(run),
    "the fleet's deletion": lambda api, estate, run: api.post("fleets/delete", {"names": ["rack"]}),
}


@pytest.mark.parametrize("rival", RIVALS.values(), ids=RIVALS)
def test_a_pass_that_lost_its_lock_writes_nothing_over_a_rival(api, estate, rival):
    estate.add_host()
    run = api.submit()
    after_rival = []

    def let_the_rival_in_before_the_write(execute, sql, *arguments):
        if sql.startswith("SAVEPOINT") and not after_rival:
            after_rival.append(None)
            rival(api, estate, run)
            after_rival.append((Allocation.objects.count(), api.get(run), api.events()))
        return execute(sql, *arguments)

    with connection.execute_wrapper(let_the_rival_in_before_the_write), pytest.raises(Conflict):
        schedule_project(estate.project.id, now=estate.now)
    assert (Allocation.objects.count(), api.get(run), api.events()) == after_rival[1]


def test_the_database_itself_refuses_a_second_owner_and_a_second_live_submission(api, estate):
    estate.add_host()
    api.submit()
    estate.settle()
    claim, job = BlockClaim.objects.get(), Job.objects.get()
    claim.id = job.id = job.allocation = None
    job.submission_num += 1

    for twin, constraint in ((claim, "one_owner_per_block"), (job, "one_live_submission")):
        with pytest.raises(IntegrityError, match=constraint), transaction.atomic():
            type(twin).objects.bulk_create([twin])


@pytest.mark.django_db(transaction=True)
def test_jobs_that_end_at_the_same_instant_leave_their_host_idle(api, estate):
    estate.add_host(blocks=8)
    runs = [api.submit() for _ in range(8)]
    estate.settle()
    for run in runs:
        estate.report(run, 0, Ended, ending="exited", started=True, exit_status=0, message="")

    def finish(run):
        reconcile_run(run["id"], now=estate.now)
        connection.close()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(finish, runs))
    assert (Instance.objects.get().status, BlockClaim.objects.count()) == ("idle", 0)
