"""The sweeps. They live in django-celery-beat's tables, where operators may edit them."""

from collections.abc import Iterable

from celery import current_app
from django_celery_beat.models import IntervalSchedule, PeriodicTask
from kombu.exceptions import OperationalError

from dstackd.core.changes import atomic_changes
from dstackd.core.errors import Refused
from dstackd.core.models import User

SWEEP_SECONDS = {
    "process_runs": 5,
    "process_submitted_jobs": 5,
    "forecast_starts": 15,
    "process_instances": 5,
    "process_fleets": 15,
    "process_volumes": 10,
    "process_gateways": 5,
    "refresh_backends": 15,
    "audit_backends": 300,
    "process_webhooks": 10,
    "record_usage": 60,
    "prune_metrics": 300,
    "prune_code": 3600,
    "prune_history": 3600,
}
EXPIRE_SECONDS = 60  # Sweeps that piled up while no worker ran are dropped.
_LONGEST_SECONDS = {"process_instances": 15}


def add_missing_sweeps() -> None:
    """Celery's `beat_schedule` setting would undo an operator's edit at each start. This never does."""
    known = set(PeriodicTask.objects.values_list("task", flat=True))
    for task, seconds in SWEEP_SECONDS.items():
        if task not in known:
            defaults = {"task": task, "interval": _interval(seconds), "expire_seconds": EXPIRE_SECONDS}
            PeriodicTask.objects.get_or_create(name=task, defaults=defaults)


def set_interval(sweeps: Iterable[PeriodicTask], seconds: int, *, actor: User) -> None:
    with atomic_changes(actor) as changes:
        for sweep in sweeps:
            if seconds > (longest := _LONGEST_SECONDS.get(sweep.task, seconds)):
                raise Refused(
                    f"'{sweep.name}' must run every {longest} s or more often. "
                    "A longer gap is taken for the server's own downtime."
                )
            sweep.interval = _interval(seconds)
            sweep.crontab = sweep.solar = sweep.clocked = None  # A task may have only one schedule.
            sweep.save()
            changes.record(f"Sweep {sweep.name} runs every {seconds} s", actor)


def set_enabled(sweeps: Iterable[PeriodicTask], *, enabled: bool, actor: User) -> None:
    with atomic_changes(actor) as changes:
        for sweep in sweeps:
            if sweep.enabled != enabled:
                sweep.enabled = enabled
                sweep.save()
                changes.record(f"Sweep {sweep.name} {'resumed' if enabled else 'paused'}", actor)


def run_now(sweeps: Iterable[PeriodicTask], *, actor: User) -> None:
    for sweep in sweeps:
        try:
            current_app.send_task(sweep.task, ignore_result=True)
        except OperationalError:
            raise Refused(f"The broker is unavailable, so '{sweep.name}' was not started.") from None
        with atomic_changes(actor) as changes:
            changes.record(f"Sweep {sweep.name} started by hand", actor)


def _interval(seconds: int) -> IntervalSchedule:
    every = {"every": seconds, "period": IntervalSchedule.SECONDS}
    return IntervalSchedule.objects.filter(**every).first() or IntervalSchedule.objects.create(**every)
