import runpy
import signal
import threading
import time
from contextlib import suppress
from datetime import timedelta
from uuid import uuid4

import pytest
from django.db import transaction

from dstackd import celery
from dstackd.core.changes import Conflict, atomic_changes
from dstackd.core.coordination import coordinator
from dstackd.core.loops import ATTEMPTS, answer_nudge
from dstackd.core.nudges import Channel, Task, accept_nudge, send_nudges
from runs.models import Run
from tests.support.waiting import freeze


@pytest.fixture(autouse=True)
def lasting_flags(monkeypatch):
    monkeypatch.setattr("dstackd.core.nudges.COALESCING_TTL", timedelta(hours=1))


@pytest.fixture
def production_broker(on_redis, settings, monkeypatch):
    """A Celery app with the settings of a production server."""
    monkeypatch.setenv("DSTACKD_DATABASE_URL", "postgresql:///unused")
    monkeypatch.setenv("DSTACKD_REDIS_URL", on_redis.url)
    settings.CELERY_BROKER_TRANSPORT = None
    for name, value in runpy.run_path(celery.__file__.replace("celery.py", "settings.py")).items():
        if name.startswith("CELERY_"):
            setattr(settings, name, value)
    settings.CELERY_BROKER_TRANSPORT_OPTIONS |= {"socket_timeout": 60}  # A stall is no outage.
    with celery.create_app() as app:
        app.set_current()
        yield app
        celery.app.set_current()


@pytest.fixture
def embedded_broker():
    for queue in ("fast", "slow"):
        take_messages(celery.app, queue)
    return celery.app


@pytest.fixture(params=["embedded_broker", "production_broker"])
def broker(request):
    return request.getfixturevalue(request.param)


def take_messages(app, queue="fast"):
    with app.connection_for_read() as connection:
        messages = iter(lambda: connection.default_channel.basic_get(queue, no_ack=True), None)
        return [(message.headers["task"], *message.payload[0]) for message in messages]


def test_a_thousand_nudges_make_one_message_until_it_is_accepted(broker):
    run_id = uuid4()
    for _ in range(1000):
        send_nudges([(Task.PROCESS_RUN, run_id)])
    assert take_messages(broker) == [("process_run", str(run_id))]
    accept_nudge(Task.PROCESS_RUN, run_id)
    send_nudges([(Task.PROCESS_RUN, run_id)])
    assert take_messages(broker) == [("process_run", str(run_id))]


def test_a_nudge_stands_only_for_its_own_task_and_subject(broker):
    a, b = uuid4(), uuid4()
    send_nudges([(Task.PROCESS_RUN, a)])
    send_nudges([(Task.PROCESS_RUN, a), (Task.PROCESS_RUN, b), (Task.PROCESS_MACHINE, a)])
    assert take_messages(broker) == [("process_run", str(a)), ("process_run", str(b))]
    assert take_messages(broker, "slow") == [("process_machine", str(a))]


@pytest.mark.django_db(transaction=True)
def test_nudges_wait_for_the_outermost_commit_and_die_with_a_rollback(embedded_broker):
    kept, woken = uuid4(), []

    def nudge(subject_id):
        with atomic_changes() as changes:
            changes.nudge(Task.PROCESS_RUN, subject_id)
            changes.wake_link(subject_id)

    end = coordinator().subscribe(Channel.LINK, woken.append)
    with suppress(Conflict), transaction.atomic():
        nudge(uuid4())
        raise Conflict
    with transaction.atomic():
        nudge(kept)
        assert (take_messages(embedded_broker), woken) == ([], [])
    end()
    assert (take_messages(embedded_broker), woken) == ([("process_run", str(kept))], [str(kept)])


def test_a_changed_run_is_called_out_after_the_commit(api, django_capture_on_commit_callbacks):
    api.submit()
    run, heard = Run.objects.get(), []
    end = coordinator().subscribe(Channel.RUNS, heard.append)
    with django_capture_on_commit_callbacks(execute=True):
        with atomic_changes() as changes:
            changes.update(run, priority=5)
            changes.update(run.jobs.get())
        assert heard == []
    end()
    assert heard == [str(run.id)]


@pytest.mark.parametrize("mishap", [signal.SIGKILL, signal.SIGSTOP], ids=["down", "frozen"])
def test_a_lost_broker_neither_fails_nor_hangs_a_request(
    api, production_broker, on_redis, django_capture_on_commit_callbacks, caplog, timeouts, mishap
):
    send_nudges([(Task.PROCESS_RUN, uuid4())])  # Leaves open connections behind.
    freeze(on_redis.process.pid)
    on_redis.process.send_signal(mishap)
    with django_capture_on_commit_callbacks(execute=True):
        api.submit()
    on_redis.stop()
    assert sum(timeouts) < 4
    assert Run.objects.count() == 1
    assert "The broker is unavailable" in caplog.text


def test_a_broker_lost_after_the_flags_went_up_is_no_error(production_broker, on_redis, settings, caplog):
    send_nudges([(Task.PROCESS_RUN, uuid4())])
    settings.REDIS_URL = None  # The flags still work.
    on_redis.stop()
    send_nudges([(Task.PROCESS_RUN, uuid4())])
    assert "The broker is unavailable" in caplog.text


def test_the_embedded_transport_wakes_a_waiting_consumer_at_once(embedded_broker, monkeypatch):
    # kombu's own transport sleeps between its looks.
    monkeypatch.setattr("kombu.transport.virtual.base.sleep", lambda _: pytest.fail("It polls."))
    with embedded_broker.connection_for_read() as connection:
        queue = connection.SimpleQueue(embedded_broker.amqp.queues["fast"], no_ack=True)
        with pytest.raises(queue.Empty):
            queue.get(timeout=0.01)
        sender = threading.Timer(0.05, send_nudges, [[(Task.PROCESS_RUN, uuid4())]])
        started = time.monotonic()
        sender.start()
        queue.get(timeout=60)
        assert time.monotonic() - started < 60  # Woken, and not timed out.
        sender.join()


@pytest.mark.parametrize("conflicts", [0, ATTEMPTS - 1, ATTEMPTS])
def test_a_conflict_is_tried_afresh_and_at_last_sent_to_the_back_of_the_queue(embedded_broker, conflicts):
    run_id, attempts = uuid4(), []

    def reconcile(subject_id, *, now):
        attempts.append(subject_id)
        if len(attempts) <= conflicts:
            raise Conflict

    answer_nudge(Task.PROCESS_RUN, str(run_id), reconcile)
    assert attempts == [run_id] * min(conflicts + 1, ATTEMPTS)
    assert take_messages(embedded_broker) == ([("process_run", str(run_id))] if conflicts == ATTEMPTS else [])


def test_a_commit_during_a_pass_sends_a_nudge_of_its_own(embedded_broker):
    nudge = (Task.PROCESS_RUN, uuid4())
    send_nudges([nudge])
    ((_, run_id),) = take_messages(embedded_broker)
    answer_nudge(Task.PROCESS_RUN, run_id, lambda _, now: send_nudges([nudge]))
    assert take_messages(embedded_broker) == [("process_run", run_id)]
