"""The sweeps. They live in django-celery-beat's tables, where operators may edit them."""

from django_celery_beat.models import IntervalSchedule, PeriodicTask

SWEEP_SECONDS = {
    "process_runs": 5,
    "process_submitted_jobs": 5,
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


def add_missing_sweeps() -> None:
    """Celery's `beat_schedule` setting would undo an operator's edit at each start. This never does."""
    known = set(PeriodicTask.objects.values_list("task", flat=True))
    for task, seconds in SWEEP_SECONDS.items():
        if task not in known:
            every = {"every": seconds, "period": IntervalSchedule.SECONDS}
            interval = IntervalSchedule.objects.filter(**every).first() or IntervalSchedule.objects.create(
                **every
            )
            defaults = {"task": task, "interval": interval, "expire_seconds": EXPIRE_SECONDS}
            PeriodicTask.objects.get_or_create(name=task, defaults=defaults)
