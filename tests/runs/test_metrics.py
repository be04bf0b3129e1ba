from datetime import timedelta

import pytest

from fleets.link.reports import Sample
from fleets.models import UsageSample
from fleets.usage import prune_samples, store_samples
from tests.support.api import latest

POLICY = {"min_gpu_utilization": 10, "time_window": "5m"}


@pytest.fixture(autouse=True)
def host(estate):
    return estate.add_host(blocks=2, gpus=4)


def sample(estate, run, *busy, ago=0, instance_id=None):
    allocation = estate.allocation(run)
    gpus = [{"busy_percent": percent, "memory_bytes": 7} for percent in busy]
    report = Sample(id=allocation.id, cpu_percent=150, memory_bytes=9, working_set_bytes=8, gpus=gpus)
    store_samples([(instance_id or allocation.instance_id, report)], now=estate.now - timedelta(seconds=ago))


def started(api, estate, **fields):
    run = api.submit(**fields)
    estate.start(run)
    return run


def test_metrics_have_dstacks_names_and_the_latest_first(api, estate):
    run = started(api, estate)
    assert api.metrics(run) == {}
    sample(estate, run, 10, None, ago=10)
    sample(estate, run, 90, 20)

    metrics = api.metrics(run, limit=5)

    assert (metrics["gpu_util_percent_gpu0"], metrics["gpu_util_percent_gpu1"]) == ([90, 10], [20, 0])
    assert {name: values[0] for name, values in metrics.items() if "util" not in name} == {
        "cpu_usage_percent": 150,
        "memory_usage_bytes": 9,
        "memory_working_set_bytes": 8,
        "cpus_detected_num": 8,
        "memory_total_bytes": 64 * 2**30,
        "gpus_detected_num": 2,
        "gpu_memory_total_bytes": 80 * 2**30,
        "gpu_memory_usage_bytes_gpu0": 7,
        "gpu_memory_usage_bytes_gpu1": 7,
    }
    middle = (estate.now - timedelta(seconds=5)).isoformat()
    assert api.metrics(run, limit=5, before=middle)["gpu_util_percent_gpu0"] == [10]
    assert api.metrics(run, limit=5, after=middle)["gpu_util_percent_gpu0"] == [90]


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        ("none", 400),
        ("train?job_num=3", 400),
        ("train?limit=x", 422),
        ("train?after=soon", 422),
        ("a%00", 422),
    ],
)
def test_a_bad_query_is_refused_and_a_stranger_too(api, api_as, rest, status):
    api.submit(name="train")
    assert api.request(f"metrics/job/{rest}", b"", method="GET").status == status
    assert api_as("stranger").request(f"metrics/job/{rest}", b"", method="GET").status == 403


def test_a_host_cannot_send_samples_for_another_hosts_job(api, estate):
    sample(estate, started(api, estate), instance_id=estate.add_host().id)
    assert not UsageSample.objects.exists()


def test_a_running_job_keeps_an_hour_of_samples_and_a_finished_one_a_week(api, estate):
    running, finished = started(api, estate), started(api, estate)
    for run in (running, finished):
        for minutes in (8 * 24 * 60, 61, 59):
            sample(estate, run, ago=minutes * 60)
    estate.end(finished)

    prune_samples(now=estate.now)

    assert [len(api.metrics(run, limit=9)["cpu_usage_percent"]) for run in (running, finished)] == [1, 2]


WINDOWS = {
    "one idle GPU is enough": (lambda ago: (95, 9), True),
    "at the threshold": (lambda ago: (10, 10), False),
    "one burst on each": (lambda ago: (50 * (ago == 100), 50 * (ago == 200)), False),
    "a sample or two are missing": (lambda ago: None if ago in (100, 110) else (0, 0), True),
    "a minute is missing": (lambda ago: None if 100 <= ago <= 160 else (0, 0), False),
    "the host has gone quiet": (lambda ago: None if ago < 60 else (0, 0), False),
    "the tool does not say": (lambda ago: (None, None), False),
    "it has no GPU": (lambda ago: (), False),
}


@pytest.mark.parametrize(("busy_at", "is_ended"), WINDOWS.values(), ids=WINDOWS)
def test_a_job_ends_only_if_a_gpu_was_seen_idle_for_the_whole_window(api, estate, busy_at, is_ended):
    run = started(api, estate, utilization_policy=POLICY)
    estate.skip(minutes=4, seconds=55)
    for ago in range(0, 300, 10):
        if (busy := busy_at(ago)) is not None:
            sample(estate, run, *busy, ago=ago)
    estate.settle()
    assert api.get(run)["status"] == "running"

    estate.skip(seconds=5)

    expected = ("terminated_due_to_utilization_policy", "stop") if is_ended else (None, "run")
    assert (latest(api.get(run))["termination_reason"], estate.allocation(run).desired) == expected


def test_the_policy_is_checked_again_and_again(api, estate):
    run = started(api, estate, utilization_policy=POLICY)
    estate.skip(hours=3)
    for ago in range(-30, 300, 10):
        sample(estate, run, 50, 0, ago=ago)
    estate.skip(seconds=30)
    assert latest(api.get(run))["termination_reason_message"] == "GPU 1 was under 10 % busy for 300 s."
