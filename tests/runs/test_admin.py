import zlib
from datetime import timedelta
from uuid import uuid4

import pytest
from django.db import connection
from django.test import Client
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dstackd.core.actions.projects import create_project
from dstackd.core.admin.sections import Columns
from dstackd.core.models import User
from fleets.link.observations import store_reports
from fleets.link.reports import Ended, Output
from fleets.models import UsageSample
from runs.models import Job, Run
from runs.reconciler import reconcile_run
from tests.support.browser import MARKUP, Console, list_url, row_url, text_of
from tests.support.passes import schedule_project


@pytest.fixture
def console(admin):
    return Console(admin)


@pytest.fixture
def submit(api, project, estate):
    """Submits a run, and places it on a machine of 64 blocks."""
    estate.add_host("local", blocks=64, cpus=64)

    def submit(*commands, **fields):
        run_id = api.submit(*commands, **fields)["id"]
        schedule_project(project.id, now=timezone.now())
        return Run.objects.get(id=run_id)

    return submit


def finish(run, *output, exit_status=0, message=""):
    """Report what the host would, and return the finished job."""
    allocation, offset, reports = run.jobs.get().allocation, 0, []
    for data in output:
        reports.append(Output(id=allocation.id, offset=offset, size=len(data), payload=zlib.compress(data)))
        offset += len(data)
    reports.append(
        Ended(id=allocation.id, ending="exited", started=True, exit_status=exit_status, message=message)
    )
    store_reports([(allocation.instance_id, report) for report in reports], now=timezone.now())
    reconcile_run(run.id, now=timezone.now())
    return run.jobs.get()


def reason_of(run):
    return Run.objects.get(id=run.id).reason


@pytest.mark.parametrize(("action", "reason"), [("stop", "stopped_by_user"), ("abort", "aborted_by_user")])
def test_an_action_ends_only_the_selected_runs(console, api, admin, submit, action, reason):
    create_project("lab", owner=admin, actor=None)
    lab = api.using(project="lab")
    lab.submit(name="train")
    selected = [submit(name="train"), Run.objects.get(id=lab.submit(name="other")["id"])]

    assert "2 runs." in text_of(console.act(action, *selected))

    assert set(Run.objects.filter(status="terminating", reason=reason)) == set(selected)


def test_a_finished_run_never_stands_for_a_namesake(console, submit):
    old = submit(name="train")
    finish(old)
    namesake = submit(name="train")

    assert "finished already" in text_of(console.act("abort", old))
    assert (reason_of(old), reason_of(namesake)) == ("all_jobs_done", "")


def test_a_button_leads_back_to_the_runs_page(console, submit):
    run = submit()

    response = console.post(
        list_url(Run), {"action": "stop", "_selected_action": run.id, "from_row_page": ""}
    )

    assert (response.url, reason_of(run)) == (row_url(run), "stopped_by_user")


def test_only_a_post_from_the_admins_own_page_stops_a_run(console, admin, submit):
    run = submit()
    form = {"action": "stop", "_selected_action": run.id}
    elsewhere = Client(enforce_csrf_checks=True)
    elsewhere.force_login(admin)

    console.get(list_url(Run), form)
    elsewhere.post(list_url(Run), form)

    assert reason_of(run) == ""


def test_a_status_cannot_be_edited(console, submit):
    run = submit()

    for row in (run, run.jobs.get()):
        assert console.post(row_url(row), {"status": "done"}).status_code == 403


def test_runs_are_listed_newest_first_and_can_be_searched_and_filtered(console, submit):
    done, active = submit(name="first"), submit(name="second")
    job = finish(done)

    assert console.rows(Run) == console.rows(Run, q="main admin") == [active, done]
    for query in ({"q": "firs"}, {"q": f" {done.id} "}, {"status__exact": "done"}):
        assert console.rows(Run, **query) == [done]
        assert console.rows(Job, **query) == [job]


def test_a_runs_page_shows_its_spec_jobs_cost_and_events(console, submit):
    run = submit("python train.py")
    job = finish(run)
    Job.objects.update(price=1.25, placed_at=job.finished_at - timedelta(hours=2))

    page = console.read(run)

    for text in (
        "commands:\n  - python train.py",
        row_url(job),
        "$2.50",
        "Job status changed: terminating -> done",
    ):
        assert text in page


def test_no_page_shows_a_runs_credentials(console, submit):
    run = submit(env={"HF_TOKEN": "hush-1"})
    job = run.jobs.get()
    run.spec["configuration"] |= {
        "registry_auth": {"username": "robot", "password": "hush-2"},
        "repos": [{"url": "https://me:hush-3@example.com/code.git"}],
    }
    Run.objects.update(spec=run.spec)

    pages = console.read(run) + console.read(job)

    assert "HF_TOKEN: (hidden)" in pages
    assert "hush" not in pages
    assert job.allocation.encrypted_workload not in pages


def test_the_pages_of_a_failed_run_and_its_job_say_how_and_where_it_ended(console, submit):
    job = finish(submit(), exit_status=137)

    for page in (console.read(job), console.read(job.run)):
        assert "Exited with status 137." in page
        assert ">local-0<" in page
    assert "Exited with status 137." in text_of(console.get(list_url(Run)))


def test_the_pages_of_a_waiting_run_and_its_job_say_what_for(console, submit):
    submit(resources={"cpu": 64})
    job = submit(retry=True).jobs.get()

    assert job.waits_for
    assert job.waits_for in console.read(job)
    assert job.waits_for in console.read(job.run)


def test_markup_in_commands_tags_and_messages_stays_text(console, submit):
    commanded, tagged, explained = submit(MARKUP), submit(), finish(submit(), exit_status=1)
    tagged.spec["configuration"]["tags"] = {"team": MARKUP}
    Run.objects.filter(id=tagged.id).update(spec=tagged.spec)
    Job.objects.filter(id=explained.id).update(message=MARKUP)

    for url in (*map(row_url, (commanded, tagged, explained, explained.run)), list_url(Run), list_url(Job)):
        assert console.shows_markup_as_text(url)


def section_of(response, title):
    assert response.status_code == 200
    return next(section for section in response.context["sections"] if section.title == title)


def test_a_retried_run_has_a_lane_and_a_log_for_each_attempt(console, api, estate):
    estate.add_host()
    run = api.submit(retry=True)
    estate.end(run, exit_status=3)
    url = row_url(Run.objects.get())
    assert "Exited with status 3. It is retried at" in text_of(console.get(url))
    estate.skip(minutes=5)
    estate.start(run)
    first, second = Job.objects.order_by("submission_num")

    lanes = section_of(console.get(url), "Timeline").lanes

    assert [(lane.attempt, lane.explanation) for lane in lanes] == [(1, "Exited with status 3."), (2, "")]
    assert [stretch.tone for stretch in lanes[1].stretches] == ["busy", "waiting", "quiet"]
    for query, shown in (({}, second), ({"job": first.id}, first), ({"job": "junk"}, second)):
        viewer = section_of(console.get(url, query), "Log")
        assert (viewer.job, viewer.choices) == (shown, [first, second])


def test_the_plots_show_each_gpu_with_gaps_for_what_is_unknown(console, api, estate):
    estate.add_host(gpus=2)
    estate.start(api.submit(resources={"gpu": 2}))
    job, usual = Job.objects.get(), {"memory_bytes": 0, "working_set_bytes": 2**31}
    for age, busy in ((10, [30, None]), (0, [90, 80])):
        gpus = {"gpu_busy_percent": busy, "gpu_memory_bytes": [2**30]}
        taken_at = timezone.now() - timedelta(seconds=age)
        UsageSample.objects.create(allocation_id=job.id, taken_at=taken_at, cpu_percent=250, **usual, **gpus)

    sections = console.get(row_url(job.run)).context["sections"]

    (plots,) = (section.sections for section in sections if isinstance(section, Columns))
    assert {plot.title: ([series.values for series in plot.series], plot.highest) for plot in plots} == {
        "CPU": ([[2.5, 2.5]], 16),
        "Memory": ([[2, 2]], 128),
        "GPU": ([[30, 90], [None, 80]], 100),
        "GPU memory": ([[1, 1], [None, None]], 80),
    }


def test_a_refresh_leaves_the_messages_and_ends_with_the_run(console, submit):
    run, live = submit(), '<meta name="live">'
    console.post(list_url(Run), {"action": "stop", "_selected_action": run.id})

    refreshed = console.get(row_url(run), headers={"X-Refresh": "1"}).text

    assert live in refreshed
    assert "Stopping 1 run" not in refreshed
    assert "Stopping 1 run" in console.read(run)
    finish(run)
    assert live not in console.read(run)


def test_a_refused_form_keeps_what_was_typed(console, submit):
    old = finish(submit(name="train")).run

    page = text_of(console.act("run_again", old, name="Not a name"))

    assert "'Not a name' cannot be the name of a run" in page
    assert 'value="Not a name"' in page
    assert Run.objects.count() == 1


def test_a_viewer_sees_a_run_and_changes_nothing(api_as, submit):
    api_as("vera", "viewer")
    viewer = Console(User.objects.get(name="vera"))
    active, finished = submit(), finish(submit()).run

    assert viewer.get(row_url(active)).context["buttons"] == {}
    viewer.act("stop", active)
    viewer.act("change_priority", active, priority=9)
    viewer.act("run_again", finished, name="again")

    assert set(Run.objects.values_list("id", "priority", "reason")) == {
        (active.id, 0, ""),
        (finished.id, 0, "all_jobs_done"),
    }


@pytest.mark.parametrize("model", [Run, Job])
def test_a_list_makes_as_many_queries_for_twenty_rows_as_for_one(console, submit, model):
    submit()
    few = console.list_queries(model)
    for _ in range(19):
        submit()

    many = console.list_queries(model)

    assert len(many) == len(few)
    for column in ("spec", "demand", "placement", "encrypted_workload"):
        assert not any(f'"{column}"' in query for query in many)


def test_the_page_of_a_waiting_run_makes_as_many_queries_for_six_jobs_as_for_two(console, api, estate):
    def queries_for(replicas):
        submitted = api.submit(type="service", port=80, replicas=replicas, retry=True)
        estate.settle()
        url = row_url(Run.objects.get(id=submitted["id"]))
        with CaptureQueriesContext(connection) as queries:
            assert "The project has no fleet" in text_of(console.get(url))
        return sum('FROM "runs_job"' in query["sql"] for query in queries)

    assert queries_for(2) == queries_for(6)


def test_a_long_list_comes_in_pages(console, submit):
    run = finish(submit(name="oldest")).run
    fields = Run.objects.values().get()
    Run.objects.bulk_create(
        Run(**fields | {"id": uuid4(), "name": f"n-{n}", "submitted_at": run.submitted_at + timedelta(n)})
        for n in range(1, 32)
    )

    assert [row.name for row in console.rows(Run, p=2)] == ["n-1", "oldest"]
    assert [row.name for row in console.rows(Run, q="N-")] == [f"n-{n}" for n in range(31, 1, -1)]
