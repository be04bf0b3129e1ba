from datetime import timedelta
from uuid import uuid4

import pytest
from django.db import DatabaseError, connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dstackd.celery import create_app
from dstackd.core.changes import Conflict, atomic_changes
from dstackd.core.locks import exclusively
from dstackd.core.loops import answer_nudge
from dstackd.core.models import User
from dstackd.core.nudges import Task
from dstackd.core.tallies import LOCK_CONFLICTS, TASK_TIMES
from dstackd.monitoring.models import CpuTime, Tally
from dstackd.monitoring.totals import prune_tallies, store_tallies
from fleets.link.reports import Sample
from fleets.models import Fleet, UsageSample
from fleets.usage import store_samples
from runs.models import Run
from tests.monitoring.scrapes import Scrape
from tests.support.api import latest

GIB = 2**30
REQUESTS = "dstack_server_requests_total"


def sample(estate, run, *busy, cpu_percent=150):
    allocation = estate.allocation(run)
    gpus = [{"busy_percent": percent, "memory_bytes": 3 * GIB} for percent in busy]
    report = Sample(id=allocation.id, cpu_percent=cpu_percent, memory_bytes=9, working_set_bytes=8, gpus=gpus)
    store_samples([(allocation.instance_id, report)], now=estate.now)


def started(api, estate, **fields):
    run = api.submit(**fields)
    estate.start(run)
    return run


def test_only_the_prometheus_token_and_global_admins_get_metrics(api, api_as, settings):
    def status(caller):
        return caller.request("/metrics", b"", method="GET").status

    scraper = api.using(token="scraper")
    assert status(scraper) == 403
    settings.PROMETHEUS_TOKEN = "scraper"

    assert (status(scraper), status(api)) == (200, 200)
    assert [status(api.using(token=token)) for token in ("", "scrape", "scräper")] == [401, 403, 403]
    assert status(api_as("ann", "admin")) == 403
    scraper.refused("/api/runs/list", status=403)


def test_instances_and_jobs_have_dstacks_names_types_and_labels(api, estate):
    host = estate.add_host(blocks=2, gpus=4, price=8.0)
    run = started(api, estate, name="train")
    sample(estate, run, 5, 5, cpu_percent=50)
    sample(estate, run, 90, None)

    scrape = Scrape(api)

    shared = {"dstack_project_name": "main", "dstack_backend": "remote", "dstack_gpu": "H100"}
    of_instance = shared | {
        "dstack_fleet_name": "rack",
        "dstack_fleet_id": str(host.fleet_id),
        "dstack_instance_name": "rack-0",
        "dstack_instance_id": str(host.id),
        "dstack_instance_type": "ssh",
    }
    of_job = shared | {
        "dstack_user_name": "admin",
        "dstack_run_name": "train",
        "dstack_run_id": run["id"],
        "dstack_job_name": "train-0-0",
        "dstack_job_id": latest(run)["id"],
        "dstack_job_num": "0",
        "dstack_replica_num": "0",
        "dstack_run_type": "task",
    }
    expected = {
        "dstack_instance_price_dollars_per_hour": ("gauge", of_instance, 8),
        "dstack_instance_gpu_count": ("gauge", of_instance, 4),
        "dstack_job_price_dollars_per_hour": ("gauge", of_job, 4),
        "dstack_job_gpu_count": ("gauge", of_job, 2),
        "dstack_job_cpu_count": ("gauge", of_job, 8),
        "dstack_job_cpu_time_seconds_total": ("counter", of_job, 20),
        "dstack_job_memory_total_bytes": ("gauge", of_job, 64 * GIB),
        "dstack_job_memory_usage_bytes": ("gauge", of_job, 9),
        "dstack_job_memory_working_set_bytes": ("gauge", of_job, 8),
        "dstack_job_gpu_usage_ratio": ("gauge", of_job | {"dstack_gpu_num": "0"}, 0.9),
        "DCGM_FI_DEV_GPU_UTIL": ("gauge", of_job | {"gpu": "0"}, 90),
    }
    for name, (kind, labels, value) in expected.items():
        [found] = scrape.find(name)
        assert (scrape.types[name], found.labels, found.value) == (kind, labels, value), name
    assert scrape.by("dstack_gpu_num", "dstack_job_gpu_memory_total_bytes") == {"0": 80 * GIB, "1": 80 * GIB}
    assert scrape.by("dstack_gpu_num", "dstack_job_gpu_memory_usage_bytes") == {"0": 3 * GIB, "1": 3 * GIB}
    assert scrape.by("gpu", "DCGM_FI_DEV_FB_USED") == {"0": 3072, "1": 3072}
    for name in ("dstack_instance_duration_seconds_total", "dstack_job_duration_seconds_total"):
        assert scrape.types[name] == "counter"
        assert scrape.total(name) > 0


def test_cpu_time_grows_past_pruned_samples_and_goes_with_its_job(api, estate):
    estate.add_host()
    run, name = started(api, estate), "dstack_job_cpu_time_seconds_total"
    sample(estate, run)
    assert [Scrape(api).total(name) for _ in range(2)] == [15, 15]
    UsageSample.objects.all().delete()
    sample(estate, run)
    assert Scrape(api).total(name) == 30

    estate.end(run)

    assert "dstack_job_" not in Scrape(api).text
    assert not CpuTime.objects.exists()


def test_runs_are_counted_by_their_end_even_once_deleted_and_waiting_jobs_by_project(api, estate):
    estate.add_host()
    for exit_status in (0, 0, 1):
        estate.end(api.submit(name="again"), exit_status=exit_status)
    for _ in range(3):
        api.submit(retry=True)
    estate.settle()

    scrape = Scrape(api)

    labels = {"dstack_project_name": "main", "dstack_user_name": "admin"}
    ends = ("", "_done", "_failed", "_terminated")
    assert [scrape.total(f"dstack_run_count{end}_total", **labels) for end in ends] == [6, 2, 1, 0]
    assert scrape.by("dstack_project_name", "dstackd_waiting_jobs") == {"main": 2}


def test_a_reused_name_makes_no_second_series_and_any_text_can_be_a_label(api, api_as, estate):
    estate.add_host()
    for _ in range(2):
        api_as("ann", "user").submit()
        User.objects.filter(name="ann").update(deleted_at=timezone.now())
    Fleet.objects.update(name='a"\\\n} 1')

    scrape = Scrape(api)

    assert scrape.by("dstack_user_name", "dstack_run_count_total") == {"ann": 2}
    assert scrape.by("dstack_fleet_name", "dstack_instance_gpu_count") == {'a"\\\n} 1': 0}


def test_steps_of_runs_count_once_committed(api, estate, django_capture_on_commit_callbacks):
    estate.add_host()
    run = api.submit(retry=True)
    Run.objects.update(triggered_at=timezone.now() - timedelta(seconds=1201))

    def lose_a_race():
        with atomic_changes() as changes:
            changes.transition(Run.objects.get(), "provisioning")
            raise Conflict

    with django_capture_on_commit_callbacks(execute=True):
        with pytest.raises(Conflict):
            lose_a_race()
        estate.end(run, exit_status=1)

    scrape, labels = Scrape(api), {"project_name": "main", "run_type": "task"}
    buckets = scrape.by("le", "dstack_submit_to_provision_duration_seconds_bucket", **labels)
    assert (len(buckets), buckets["1200.0"], buckets["1800.0"], buckets["+Inf"]) == (18, 0, 1, 1)
    assert scrape.total("dstack_pending_runs_total", **labels) == 1


def test_requests_are_labelled_by_route_and_never_by_a_strangers_words(api):
    api.post("secrets/list")
    api.post("secrets/list")
    api.using(token="").refused("secrets/list", status=401)
    for word in ("first", "second"):
        api.using(project=word).refused("secrets/list", status=404)
        api.request(f"/api/{word}")
        api.request(f"/{word}", method=word.upper())

    scrape = Scrape(api)

    route = "/api/project/{project_name}/secrets/list"
    names = ("method", "endpoint", "http_status", "project_name")
    assert {tuple(one.labels[name] for name in names): one.value for one in scrape.find(REQUESTS)} == {
        ("POST", route, "200", "main"): 2,
        ("POST", route, "401", "main"): 1,
        ("POST", route, "404", "None"): 2,
        ("POST", "__not_found__", "404", "None"): 2,
        ("OTHER", "__non_api__", "404", "None"): 2,
    }
    assert scrape.total("dstack_server_request_duration_seconds_count", endpoint=route) == 5


def test_conflicts_are_counted_and_cost_no_query(api, django_assert_num_queries):
    losses = [Conflict(), Conflict()]

    def reconcile(subject_id, *, now):
        if losses:
            raise losses.pop()

    def meet_the_lock_once():
        if visitors:
            exclusively([("process_run", 1)], visitors.pop())

    visitors = [pytest.fail]
    with django_assert_num_queries(0):
        answer_nudge(Task.PROCESS_FLEET, str(uuid4()), reconcile)
        exclusively([("process_run", 1)], meet_the_lock_once)

    scrape = Scrape(api)
    assert scrape.by("task", "dstackd_version_conflicts_total") == {"process_fleet": 2}
    assert scrape.by("task", "dstackd_lock_conflicts_total") == {"process_run": 1}


@pytest.mark.django_db(transaction=True)
def test_tasks_are_timed_by_outcome(api):
    @create_app().task(name="divide", shared=False)
    def divide(by):
        return 1 / by

    divide(1)
    divide(2)
    with pytest.raises(ZeroDivisionError):
        divide(0)

    assert Scrape(api).by("outcome", "dstackd_task_duration_seconds_count") == {"ok": 2, "failed": 1}


def test_a_histogram_adds_up_over_several_stores(api):
    for seconds in (0.1, 0.25, 400):
        TASK_TIMES.observe(seconds, "t", "ok")
        store_tallies()

    scrape = Scrape(api)

    assert list(scrape.by("le", "dstackd_task_duration_seconds_bucket").values()) == [0, 0, 1, *[2] * 5, 3]
    assert scrape.total("dstackd_task_duration_seconds_sum") == pytest.approx(400.35)


def test_what_the_database_did_not_take_is_stored_later(api):
    def refuse(*_):
        raise DatabaseError

    store_tallies()
    LOCK_CONFLICTS.add("t")
    with connection.execute_wrapper(refuse), pytest.raises(DatabaseError):
        store_tallies()
    LOCK_CONFLICTS.add("t")

    assert [Scrape(api).total("dstackd_lock_conflicts_total") for _ in range(2)] == [2, 2]


def test_only_series_that_are_wholly_unused_are_pruned(api):
    TASK_TIMES.observe(1, "gone", "ok")
    TASK_TIMES.observe(1, "kept", "ok")
    store_tallies()
    Tally.objects.update(added_at=timezone.now() - timedelta(days=31))
    TASK_TIMES.observe(100, "kept", "ok")
    store_tallies()

    prune_tallies(now=timezone.now())

    assert Scrape(api).by("task", "dstackd_task_duration_seconds_count") == {"kept": 2}


def test_a_scrape_takes_as_many_queries_for_many_jobs_as_for_one(api, estate):
    def queries_with(more):
        for _ in range(more):
            estate.add_host(gpus=1)
            sample(estate, started(api, estate), 50)
        with CaptureQueriesContext(connection) as queries:
            Scrape(api)
        return len(queries)

    Scrape(api)
    assert queries_with(1) == queries_with(3)
