from django.db import models
from django.db.models import Q

from runs.models.runs import Run


class Dependency(models.Model):
    """One name in a run's `dstackd-after`, bound to the run that had the name at the time."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="dependencies")
    needed = models.ForeignKey(Run, models.PROTECT, related_name="+", db_index=False)
    name = models.CharField(max_length=200, db_index=True)
    is_open = models.BooleanField(help_text="Until `run` has been told how `needed` has ended.")

    class Meta:
        indexes = [models.Index(fields=["needed", "id"], condition=Q(is_open=True), name="dependencies_open")]

    def __str__(self) -> str:
        return f"{self.run} after {self.name}"
