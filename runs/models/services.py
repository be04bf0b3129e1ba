from functools import cached_property
from uuid import uuid4

from django.db import models

from dstackd.core.models import User
from runs.models.runs import Run
from runs.specs.run import RunSpec


class Service(models.Model):
    """What a run has besides, if it is a service. The run's version guards it."""

    run = models.OneToOneField(Run, models.CASCADE, primary_key=True, related_name="service")
    is_on_gateway = models.BooleanField(default=False, help_text="Otherwise the server's proxy serves it.")
    url = models.TextField()
    model_name = models.TextField(blank=True)
    model_url = models.TextField(blank=True)

    counts = models.JSONField(default=dict, help_text="By group: the replicas wanted, and since when.")
    stable_num = models.PositiveIntegerField(default=0, help_text="The latest deployment that was completed.")
    halted_num = models.PositiveIntegerField(null=True, help_text="The latest whose rollout was halted.")
    halt_reason = models.TextField(blank=True)
    note = models.TextField(blank=True, help_text="Why its replicas are not as its spec has them.")

    def __str__(self) -> str:
        return f"service {self.run_id}"


class Deployment(models.Model):
    """A version of a service, kept so that it can be rolled back to."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    run = models.ForeignKey(Run, models.CASCADE, related_name="deployments", db_index=False)
    num = models.PositiveIntegerField("number")
    spec = models.JSONField()
    given_spec = models.JSONField(null=True, help_text="As its user gave it, if a policy changed it.")
    revisions = models.JSONField(default=dict, help_text="By group.")
    changes = models.TextField(blank=True, help_text="The fields that differ from the one before.")
    is_completed = models.BooleanField("completed", default=False, help_text="It replaced all before it.")
    user = models.ForeignKey(User, models.PROTECT, related_name="+")
    created_at = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "num"], name="one_deployment_per_number")]

    def __str__(self) -> str:
        return f"deployment {self.num}"

    @cached_property
    def run_spec(self) -> RunSpec:
        return RunSpec.model_validate(self.spec)
