from datetime import UTC, date, datetime, timedelta
from uuid import uuid4

import pytest

from dstackd.usage.metering import (
    Amounts,
    Asset,
    Kind,
    Span,
    Stretch,
    Tenancy,
    decide_entries,
    decide_stretches,
    gpu_type,
)

PROJECT, ANN, BOB = uuid4(), uuid4(), uuid4()
EVE = datetime(2027, 12, 31, tzinfo=UTC)


def hours(start, end):
    return Span(EVE + timedelta(hours=start), EVE + timedelta(hours=end))


def host(start, end, *tenancies, prices=((0, 8),), kind=Kind.IDLE, gpus=4):
    changes = [(EVE + timedelta(hours=at), price) for at, price in prices]
    return Asset(hours(start, end), PROJECT, kind, changes, gpus, "H100:80GB", tenancies)


def job(user, start, end, gpus, *stretches):
    return Tenancy(hours(start, end), PROJECT, user, gpus / 4, gpus, "H100:80GB", stretches)


def idle(gpu_hours, cost):
    return Amounts(idle_gpu_hours=gpu_hours, cost=cost, idle_cost=cost)


CASES = {
    "an idle machine is nobody's": (host(0, 2), {None: idle(8, 16)}),
    "a job pays for its blocks while it holds them": (
        host(0, 4, job(ANN, 1, 3, 1)),
        {ANN: Amounts(gpu_hours=2, cost=4), None: idle(14, 28)},
    ),
    "a full machine leaves nothing idle": (
        host(0, 1, job(ANN, -5, 9, 3), job(BOB, 0, 1, 1)),
        {ANN: Amounts(gpu_hours=3, cost=6), BOB: Amounts(gpu_hours=1, cost=2)},
    ),
    "a price holds from its change on": (
        host(0, 3, job(ANN, 0, 3, 4), prices=[(1, 8), (2, 20)]),
        {ANN: Amounts(gpu_hours=12, cost=28)},
    ),
    "only sampled idleness is unused": (
        host(0, 4, job(ANN, 0, 4, 4, Stretch(hours(0, 1), 4, 1), Stretch(hours(3, 7), 2, 2))),
        {ANN: Amounts(gpu_hours=16, sampled_gpu_hours=6, unused_gpu_hours=3, cost=32, unused_cost=6)},
    ),
    "jobs that seem to overlap pay for the machine once": (
        host(0, 1, job(ANN, 0, 1, 4), job(BOB, 0, 1, 4)),
        {ANN: Amounts(gpu_hours=4, cost=4), BOB: Amounts(gpu_hours=4, cost=4)},
    ),
    "a volume is not idle": (host(0, 2, kind=Kind.VOLUME, gpus=0), {None: Amounts(cost=16)}),
    "a free machine without GPUs leaves no row": (host(0, 2, prices=[], gpus=0), {}),
    "one that ended before the time is left out": (host(2, 1), {}),
}


@pytest.mark.parametrize(("asset", "expected"), CASES.values(), ids=CASES.keys())
def test_a_machines_cost_goes_to_those_who_held_it(asset, expected):
    assert {key.user_id: amounts for key, amounts in decide_entries([asset]).items()} == expected


def test_time_is_split_at_each_midnight_in_utc():
    entries = decide_entries([host(23, 50, job(ANN, 0, 99, 4))])

    assert {key.day: amounts.gpu_hours for key, amounts in entries.items()} == {
        date(2027, 12, 31): 4,
        date(2028, 1, 1): 96,
        date(2028, 1, 2): 8,
    }


SAMPLES = {
    "samples that agree make one stretch": ({0: [0, 90], 2: [4, 5], 5: [1, 70]}, [(0, 8, 2, 1)]),
    "a sample speaks until the next": ({0: [0], 1: [90]}, [(0, 1, 1, 1), (1, 4, 1, 0)]),
    "a gap is not bridged": ({0: [0], 10: [0]}, [(0, 3, 1, 1), (10, 13, 1, 1)]),
    "a GPU that the tool is silent on is not idle": ({0: [None, 0]}, [(0, 3, 1, 1)]),
}


@pytest.mark.parametrize(("samples", "expected"), SAMPLES.values(), ids=SAMPLES.keys())
def test_samples_speak_for_a_short_time(samples, expected):
    timed = [(EVE + timedelta(hours=at), percents) for at, percents in samples.items()]

    assert decide_stretches(timed, interval=timedelta(hours=2)) == [
        Stretch(hours(start, end), *counts) for start, end, *counts in expected
    ]


def test_a_gpu_type_has_its_memory_and_names_a_mix():
    small, big = ({"name": "A100", "memory_mib": size * 1024} for size in (40, 80))

    assert [gpu_type(gpus) for gpus in ([], [big, big], [big, small])] == [
        "",
        "A100:80GB",
        "A100:40GB + A100:80GB",
    ]
