"""Beat and the workers go back to work as soon as their trouble is over."""

import threading
from contextlib import ExitStack
from datetime import timedelta

import kombu
import pytest
from django.utils import timezone
from django_celery_beat.models import PeriodicTask
from django_celery_beat.schedulers import ModelEntry
from kombu.utils.imports import symbol_by_name

from dstackd.celery import app
from dstackd.monitoring.beat import Beat
from dstackd.schedule import add_missing_sweeps, set_interval
from tests.support.services import Redis


def test_a_worker_finds_a_broker_that_has_been_away_for_long_within_a_second(monkeypatch):
    redis, slept, outage_seconds = Redis(), [], 100

    def sleep(seconds):
        slept.append(seconds)
        if sum(slept) >= outage_seconds and redis.process is None:
            stack.enter_context(redis)

    monkeypatch.setattr("kombu.utils.functional.sleep", sleep)
    consumer_class = symbol_by_name(app.conf.worker_consumer)
    consumer = consumer_class.__new__(consumer_class)
    consumer.app, consumer.broker_connection_retry_attempt = app, 0
    with ExitStack() as stack, kombu.Connection(redis.url) as connection:
        assert consumer.ensure_connected(connection).connected

    assert sum(slept) <= outage_seconds + 1


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("whose", ["another beat's", "its own"])
def test_sweeps_go_on_after_a_clock_that_was_ahead_has_sent_them(admin, monkeypatch, whose):
    add_missing_sweeps()
    PeriodicTask.objects.exclude(task="record_usage").delete()
    set_interval(PeriodicTask.objects.all(), 1, actor=admin)
    beat, sent, hour = Beat(app, is_alone=True), [], timedelta(hours=1)
    PeriodicTask.objects.update(last_run_at=timezone.now() + (-hour if whose == "its own" else hour))
    advance = ModelEntry.__next__

    def advance_by_a_wrong_clock(entry):
        following = advance(entry)
        following.last_run_at = following.model.last_run_at = timezone.now() + hour
        return following

    def send(_, entry, **__):
        sent.append(entry.task)
        if len(sent) == 2:
            beat.stop()

    if whose == "its own":
        monkeypatch.setattr(ModelEntry, "__next__", advance_by_a_wrong_clock)
    monkeypatch.setattr("celery.beat.Scheduler.apply_async", send)
    give_up = threading.Timer(60, beat.stop)
    give_up.start()
    beat.run()
    give_up.cancel()

    assert sent == ["record_usage"] * 2
