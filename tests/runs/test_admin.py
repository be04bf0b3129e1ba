import zlib
from datetime import timedelta

import pytest
from django.test import Client
from django.utils import timezone

from dstackd.core.actions.projects import create_project
from fleets.link.observations import store_reports
from fleets.link.reports import Ended, Output
from runs.admin import TAIL_BYTES
from runs.models import Job, Run
from runs.reconciler import reconcile_run
from runs.scheduler import schedule_project
from tests.support.browser import MARKUP, Console, list_url, row_url, text_of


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


def test_a_jobs_page_says_how_and_where_it_ended(console, submit):
    job = finish(submit(), b"\x1b[31m10%\r100%\x1b[0m\r\n", b"bad \xff\0byte\n", exit_status=137)

    page = console.read(job)

    for text in ("container_exited_with_error", ">137<", ">local-0<", "<pre>100%\nbad \ufffdbyte\n</pre>"):
        assert text in page


def test_a_waiting_jobs_page_says_what_for(console, submit):
    submit(resources={"cpu": 64})
    job = submit(retry=True).jobs.get()

    assert job.waits_for
    assert job.waits_for in console.read(job)


def test_only_the_tail_of_long_output_is_shown(console, submit):
    page = console.read(finish(submit(), b"the-start", b"." * TAIL_BYTES, b"the-end"))

    assert "the-start" not in page
    assert "earlier output" in page
    assert "the-end</pre>" in page


def test_markup_in_commands_output_and_messages_stays_text(console, submit):
    commanded = submit(MARKUP)
    printed = finish(submit(), MARKUP.encode())
    explained = finish(submit())
    Job.objects.filter(id=explained.id).update(message=MARKUP)

    for row in (commanded, printed, explained, explained.run):
        assert console.shows_markup_as_text(row_url(row))


@pytest.mark.parametrize("model", [Run, Job])
def test_a_list_makes_as_many_queries_for_fifty_rows_as_for_one(console, submit, model):
    submit()
    few = console.list_queries(model)
    for _ in range(49):
        submit()

    many = console.list_queries(model)

    assert len(many) == len(few)
    for column in ("spec", "demand", "placement", "encrypted_workload"):
        assert not any(f'"{column}"' in query for query in many)
