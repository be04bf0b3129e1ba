from django.db import models
from django.db.models import Q

from dstackd.core.models import Project, User
from dstackd.core.models.base import choices_of
from dstackd.usage.metering import Kind


class Entry(models.Model):
    """A day's usage, in UTC. It refers to no run or machine, and so outlives them."""

    day = models.DateField()
    project = models.ForeignKey(Project, models.PROTECT, related_name="+", db_index=False)
    user = models.ForeignKey(
        User, models.PROTECT, null=True, related_name="+", help_text="Only jobs have one."
    )
    kind = models.CharField(max_length=16, choices=choices_of(Kind))
    gpu = models.TextField("GPU type", blank=True)

    # See `Amounts`.
    gpu_hours = models.FloatField(default=0)
    sampled_gpu_hours = models.FloatField(default=0)
    unused_gpu_hours = models.FloatField(default=0)
    idle_gpu_hours = models.FloatField(default=0)
    cost = models.FloatField(default=0)
    unused_cost = models.FloatField(default=0)
    idle_cost = models.FloatField(default=0)

    class Meta:
        verbose_name_plural = "entries"
        constraints = [
            models.UniqueConstraint(
                fields=["day", "project", "user", "kind", "gpu"], name="one_entry_per_user"
            ),
            models.UniqueConstraint(
                fields=["day", "project", "kind", "gpu"], condition=Q(user=None), name="one_entry_per_project"
            ),
        ]

    def __str__(self) -> str:
        return f"usage of {self.project_id} on {self.day}"


class Mark(models.Model):
    """The one row that says how far the ledger goes. It moves in the transaction that adds to the entries."""

    id = models.PositiveSmallIntegerField(primary_key=True, default=1)
    recorded_until = models.DateTimeField()
    unbilled_ids = models.JSONField(
        default=list,
        help_text="Launches and volumes that it has passed before their provider confirmed them.",
    )

    def __str__(self) -> str:
        return f"usage until {self.recorded_until}"


class Reading(models.Model):
    """A point of the charts: the sums of the looks that sweeps took during one step of time."""

    step = models.DurationField()
    start = models.DateTimeField()
    looks = models.PositiveIntegerField(default=0)
    sums = models.JSONField(default=dict, help_text="By project: the fields of a `Level`.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["step", "start"], name="one_reading_per_step")]

    def __str__(self) -> str:
        return f"reading of {self.step} from {self.start}"
