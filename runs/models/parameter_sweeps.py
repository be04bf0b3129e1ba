from uuid import uuid4

from django.db import models
from django.db.models import Q

from dstackd.core.models import Project, User
from dstackd.core.models.base import choices_of
from runs.statuses import FINAL_RUN_STATUSES, RunReason, RunStatus


class ParameterSweep(models.Model):
    """Runs of one spec that differ in their environments. Whoever changes it locks it, before any run."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    project = models.ForeignKey(Project, models.PROTECT, related_name="parameter_sweeps", db_index=False)
    user = models.ForeignKey(User, models.PROTECT, related_name="+")
    name = models.CharField(max_length=200)
    digest = models.CharField(max_length=64, help_text="Of the request, so that a repeat is known as one.")
    size = models.PositiveIntegerField("runs")
    max_running = models.PositiveIntegerField("at a time")

    status = models.CharField(
        max_length=16,
        choices=choices_of([RunStatus.RUNNING, RunStatus.TERMINATING, *FINAL_RUN_STATUSES]),
        default=RunStatus.RUNNING.value,
    )
    reason = models.CharField(
        max_length=64, choices=choices_of([RunReason.STOPPED_BY_USER, RunReason.ABORTED_BY_USER]), blank=True
    )

    submitted_at = models.DateTimeField()
    due_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["project", "name"], name="one_parameter_sweep_per_name")
        ]
        indexes = [
            models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="parameter_sweeps_due")
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def turn_note(self) -> str:
        """What a run says while it waits for its turn."""
        return f"Parameter sweep '{self}' runs {self.max_running} at a time"
