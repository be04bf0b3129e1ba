"""How a web process keeps a replica from being stopped under its requests."""

from datetime import timedelta
from uuid import uuid4

from django.db import models
from django.db.models.functions import Now

from runs.models.runs import Job

PROXY_TTL = timedelta(seconds=15)


class Proxy(models.Model):
    """A running web process. Its uses count for as long as it keeps `seen_at` fresh."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    seen_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"proxy {self.id}"


class ReplicaUseQuerySet(models.QuerySet["ReplicaUse"]):
    def alive(self) -> "ReplicaUseQuerySet":
        return self.filter(
            proxy__seen_at__gt=Now() - PROXY_TTL
        )  # The database's clock: the one that all share.


class ReplicaUse(models.Model):
    """A proxy may be sending requests to this job.

    The proxy commits the row, and only then reads whether the job is registered. The run loop commits that it
    is not, and only then reads the rows. So at least one of them sees the other.
    """

    proxy = models.ForeignKey(Proxy, models.CASCADE, related_name="uses", db_index=False)
    job = models.ForeignKey(Job, models.CASCADE, related_name="uses")

    objects = ReplicaUseQuerySet.as_manager()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["proxy", "job"], name="one_use_per_proxy")]

    def __str__(self) -> str:
        return f"use of {self.job_id} by {self.proxy_id}"
