from datetime import timedelta

import pytest
from django.utils import timezone
from django_celery_beat.models import PeriodicTask

from dstackd.celery import create_app
from dstackd.monitoring import beat
from dstackd.schedule import add_missing_sweeps

pytestmark = pytest.mark.django_db(transaction=True)

NEVER = 3600


def start_scheduler(sent):
    """Every sweep is overdue."""
    add_missing_sweeps()
    PeriodicTask.objects.update(last_run_at=timezone.now() - timedelta(days=1))
    return beat.Scheduler(create_app(), send=lambda _, entry: sent.append(entry.task))


def test_sweeps_are_sent_without_a_query(monkeypatch, django_assert_num_queries):
    monkeypatch.setattr(beat, "EDITS_SECONDS", NEVER)
    scheduler = start_scheduler(sent := [])
    sweeps = set(PeriodicTask.objects.values_list("task", flat=True))
    with django_assert_num_queries(0):
        for _ in sweeps:
            scheduler.tick()
    assert set(sent) == sweeps


def test_an_edit_shows_at_the_next_look(monkeypatch):
    monkeypatch.setattr(beat, "EDITS_SECONDS", NEVER)
    scheduler = start_scheduler([])
    sweep = PeriodicTask.objects.get(task="process_volumes")
    sweep.enabled = False
    sweep.save()
    assert sweep.name in scheduler.schedule
    monkeypatch.setattr(beat, "EDITS_SECONDS", 0)
    assert sweep.name not in scheduler.schedule
