import threading
from datetime import timedelta

import pytest
from django.db import OperationalError, connection, transaction
from django.db.models import Sum
from django.test.utils import CaptureQueriesContext
from hypothesis import given, settings
from hypothesis import strategies as st

from dstackd.core.models import User
from dstackd.usage.ledger import SETTLING_TIME, catch_up, recorded_until
from dstackd.usage.metering import Amounts
from dstackd.usage.models import Entry, Reading
from dstackd.usage.reports import Grouping, summarize, total_of
from dstackd.usage.tasks import record_usage
from fleets.models import Launch, PriceChange, UsageSample
from fleets.models.volumes import Volume
from runs.models import Job, Run
from tests.core.racing import at_once
from tests.support.history import past_launch, past_sample, save
from tests.usage.past import at, job, machine, record, volume


def ledger(*group_by):
    rows = summarize(Entry.objects.all(), [Grouping(name) for name in group_by])
    return {tuple(labels.values()): pytest.approx(amounts) for labels, amounts in rows}


def test_the_first_sweep_counts_what_was_stored_before_it_and_splits_the_months(project, admin, account):
    host = machine(project, 0, price=8)
    job(host, [0, 1], admin, 3, 6)
    save(past_launch(machine(project, 1, 5, kind="gateway", price=0.5, gpus=0), account))
    volume(account, 2, price=0.25)

    record(10)

    assert ledger("month", "kind", "user", "gpu") == {
        ("2024-02", "job", "admin", "H100:80GB"): Amounts(gpu_hours=2, cost=4),
        ("2024-03", "job", "admin", "H100:80GB"): Amounts(gpu_hours=4, cost=8),
        ("2024-02", "idle", None, "H100:80GB"): Amounts(idle_gpu_hours=14, cost=28, idle_cost=28),
        ("2024-03", "idle", None, "H100:80GB"): Amounts(idle_gpu_hours=20, cost=40, idle_cost=40),
        ("2024-02", "gateway", None, None): Amounts(cost=1.5),
        ("2024-03", "gateway", None, None): Amounts(cost=0.5),
        ("2024-02", "volume", None, None): Amounts(cost=0.5),
        ("2024-03", "volume", None, None): Amounts(cost=1.5),
    }


def test_unused_gpus_come_from_samples_and_outlive_them_and_their_run(project, admin, settings):
    settings.METRICS_INTERVAL = timedelta(minutes=20)  # So a sample speaks for up to half an hour.
    allocation = job(machine(project, 0, 3, price=8, gpus=2), [0, 1], admin, 0, 3)
    save(*(past_sample(allocation, at(hour), [0, 80]) for hour in (0, 0.5, 2)))
    for hour in (0.25, 0.6, 3):  # Each but the last in the middle of a sample's time.
        record(hour)

    UsageSample.objects.all().delete()
    Run.objects.all().delete()
    record(4)

    assert ledger("user") == {
        ("admin",): Amounts(gpu_hours=6, sampled_gpu_hours=3, unused_gpu_hours=1.5, cost=24, unused_cost=6)
    }


def test_what_a_provider_confirms_late_is_counted_from_its_start(project, account):
    late, refused = (
        past_launch(machine(project, 0, kind="cloud", price=10), account, machine_id="") for _ in range(2)
    )
    save(late, refused)
    disk = volume(account, 1, price=None)
    record(2)
    record(30)
    assert ledger("kind") == {}

    Launch.objects.filter(id=late.id).update(machine_id="i-1")
    Launch.objects.filter(id=refused.id).update(closed_at=at(30.5))
    Volume.objects.filter(id=disk.id).update(price=1)
    record(31)
    record(32)

    assert {labels: amounts.expected.cost for labels, amounts in ledger("month", "kind").items()} == {
        ("2024-02", "idle"): 40,
        ("2024-03", "idle"): 280,
        ("2024-02", "volume"): 3,
        ("2024-03", "volume"): 28,
    }


def test_a_sweep_that_dies_while_it_writes_leaves_its_time_to_the_next(project):
    machine(project, 0, price=1)
    record(1)

    def die_at_the_entries(execute, sql, *rest):
        if sql.startswith('INSERT INTO "usage_entry"'):
            raise OperationalError("the connection was lost")
        return execute(sql, *rest)

    with pytest.raises(OperationalError), connection.execute_wrapper(die_at_the_entries):
        record(2)
    assert recorded_until() == at(1)
    record(3)

    assert total_of(Entry.objects.all()).cost == pytest.approx(3)


@pytest.mark.django_db(transaction=True)
def test_two_sweeps_that_loaded_the_same_time_add_it_once(project):
    machine(project, 0, price=1)
    record(1)
    both_have_loaded = threading.Barrier(2, timeout=60)

    def meet_before_writing(execute, sql, *rest):
        if sql.startswith('UPDATE "usage_mark"'):
            both_have_loaded.wait()
        return execute(sql, *rest)

    def sweep():
        with connection.execute_wrapper(meet_before_writing):
            record(3)

    at_once([sweep, sweep])

    assert total_of(Entry.objects.all()).cost == pytest.approx(3)


def test_a_sweep_makes_as_many_queries_for_many_machines_as_for_one(project, admin, account):
    def queries_with(count, hour):
        for _ in range(count):
            job(machine(project, 0, price=1), [0], User.objects.create(name=f"u{User.objects.count()}"), 0)
            save(past_launch(machine(project, 0, kind="cloud", price=1), account))
        record(hour)
        with CaptureQueriesContext(connection) as queries:
            record(hour + 0.5)
        return len(queries)

    assert queries_with(1, 1) == queries_with(5, 2)


def test_the_task_takes_a_reading_and_moves_the_ledger(estate):
    estate.add_host(gpus=2)

    record_usage.run()

    assert [reading.sums for reading in Reading.objects.all()] == [
        {estate.project.id.hex: [0, 2, 0, 0, 0, 0, 0]}
    ] * 3
    assert recorded_until() is not None


def test_a_cloud_job_costs_in_the_ledger_what_its_run_shows(sky):
    sky.apply()
    run, stopped = (sky.api.submit() for _ in range(2))
    sky.work()
    sky.skip(minutes=2)
    sky.api.stop(stopped)  # While its machine boots.
    sky.boot()
    sky.start(run)
    sky.skip(hours=2)
    sky.end(run)
    sky.work(seconds=600, every=100)

    now = sky.now
    catch_up(now=now + SETTLING_TIME)

    jobs = [each.total_cost(now) for each in Job.objects.all()]
    machines = sum(
        it.offer.price * ((it.closed_at or now) - it.created_at) / timedelta(hours=1)
        for it in Launch.objects.all()
    )
    costs = dict(Entry.objects.values_list("kind").annotate(Sum("cost")))
    assert min(jobs) > 0
    assert costs == pytest.approx({"job": sum(jobs), "idle": machines - sum(jobs)})


MINUTES = st.integers(0, 40 * 60).map(lambda minutes: minutes / 60)
PRICES = st.integers(0, 4000).map(lambda cents: cents / 100)
MACHINES = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["ssh", "cloud"]),
        "life": st.lists(MINUTES, min_size=2, max_size=2).map(sorted),
        "has_ended": st.booleans(),
        "price": PRICES,
        "changes": st.lists(st.tuples(MINUTES, PRICES), max_size=2).map(sorted),
        # For each of its blocks, the times at which a job starts or ends. The last may still run.
        "blocks": st.lists(st.lists(MINUTES, max_size=3).map(sorted), min_size=1, max_size=3),
    }
)


def add_generated(project, account, until, kind, life, has_ended, price, changes, blocks):
    """Return what it has cost by `until`, and the GPU-hours that it offered and that jobs held."""
    start, end = life[0], min(life[1] if has_ended else until, until)
    instance = machine(
        project, start, life[1] if has_ended else None, kind=kind, price=price, gpus=len(blocks)
    )
    changes = [(since, new) for since, new in changes if since >= start and kind == "ssh"]
    save(*(PriceChange(instance=instance, since=at(since), price=new) for since, new in changes))
    save(*[past_launch(instance, account)] * (kind == "cloud"))
    held = 0
    for block, times in enumerate(blocks):
        for begun, ended in zip(times[::2], [*times[1::2], None], strict=False):
            job(instance, [block], project.owner, begun, ended)
            held += max(min(end, until if ended is None else ended) - max(start, begun), 0)
    prices = [(start, price), *changes]
    ends = [*(since for since, _ in changes), end]
    cost = sum(
        each * max(min(last, end) - since, 0) for (since, each), last in zip(prices, ends, strict=True)
    )
    return cost, len(blocks) * max(end - start, 0), held


def test_the_rows_add_up_to_what_the_machines_cost_whenever_sweeps_come(project, account):
    @settings(max_examples=25)
    @given(st.lists(MACHINES, min_size=1, max_size=3), st.lists(MINUTES, max_size=3), PRICES)
    def check(machines, sweeps, volume_price):
        with transaction.atomic():
            until = 41
            cost, offered, held = map(
                sum, zip(*(add_generated(project, account, until, **each) for each in machines), strict=True)
            )
            volume(account, 0, 7, price=volume_price)
            for hour in [*sweeps, until, until]:  # Also twice, and with a clock that goes back.
                record(hour)

            total = total_of(Entry.objects.all())
            assert (total.cost, total.gpu_hours, total.idle_gpu_hours) == pytest.approx(
                (cost + 7 * volume_price, held, offered - held), abs=1e-6
            )
            assert min(map(min, Entry.objects.values_list(*Amounts._fields)), default=0) >= 0
            transaction.set_rollback(True)

    check()
