from datetime import timedelta

from django.db import models
from django.db.models.functions import Now

SILENCE_LIMIT = timedelta(seconds=20)


class PresenceQuerySet(models.QuerySet["Presence"]):
    def alive(self) -> "PresenceQuerySet":
        return self.filter(seen_at__gt=Now() - SILENCE_LIMIT)  # The database's clock: the one that all share.


class Presence(models.Model):
    """A process in one of its roles. A worker has one for each queue."""

    id = models.UUIDField(primary_key=True)
    role = models.CharField(max_length=16)
    queue = models.CharField(max_length=16, blank=True)
    host = models.CharField(max_length=255)
    trouble = models.TextField(blank=True, help_text='Why it does no work. Completes "it ...".')
    backlog = models.PositiveIntegerField(default=0, help_text="Tasks that wait for one of its threads.")
    seen_at = models.DateTimeField()

    objects = PresenceQuerySet.as_manager()

    def __str__(self) -> str:
        return f"{self.role} on {self.host}"


class BeatLease(models.Model):
    """The one row that says which beat sends the sweeps."""

    holder = models.UUIDField(null=True)
    renewed_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"lease of beat {self.holder}"


class Tally(models.Model):
    """What all processes together have added to a counter, or to a bucket or the sum of a histogram."""

    metric = models.CharField(max_length=100)
    labels = models.TextField(help_text="Their values, as a JSON list.")
    part = models.CharField(max_length=16)
    value = models.FloatField()
    added_at = models.DateTimeField()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["metric", "labels", "part"], name="one_tally_per_cell")
        ]

    def __str__(self) -> str:
        return f"{self.metric} {self.labels} {self.part}"


class CpuTime(models.Model):
    """What a job's samples have added up to. It outlasts them, so that the counter never falls."""

    job_id = models.UUIDField(primary_key=True)
    seconds = models.FloatField()
    counted_until = models.DateTimeField()

    def __str__(self) -> str:
        return f"CPU time of job {self.job_id}"
