"""What a project or one of its users may take of the machines, and what each has taken lately."""

from django.db import models
from django.db.models import Q

from dstackd.core.models.base import choices_of
from dstackd.core.models.projects import Project
from dstackd.core.models.users import User
from dstackd.core.specs.sharing import Discipline


class Allowance(models.Model):
    """Without a user it is the whole project's. A limit that is empty is none."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="allowances")
    user = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="+")

    weight = models.FloatField(default=1, help_text="Its share, against the others' weights.")
    max_gpus = models.JSONField(default=dict, blank=True, help_text="By lower-case name, or `any`.")
    max_instances = models.PositiveIntegerField(null=True, blank=True)
    max_active_runs = models.PositiveIntegerField(null=True, blank=True, help_text="Others wait.")
    max_priority = models.PositiveSmallIntegerField(null=True, blank=True)
    monthly_budget = models.FloatField(null=True, blank=True, help_text="In dollars.")

    # Only a project's count.
    discipline = models.CharField(
        max_length=16, choices=choices_of(Discipline), default=Discipline.BACKFILL.value
    )
    shares_fairly = models.BooleanField(default=False, help_text="Among its users.")
    may_borrow = models.BooleanField(default=False, help_text="Idle quota, for preemptible runs.")

    # The ledger keeps these two, where there is a budget.
    spent = models.FloatField(default=0, editable=False, help_text="In the month of `spent_until`.")
    spent_until = models.DateTimeField(null=True, editable=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["project", "user"], name="one_allowance_per_user"),
            models.UniqueConstraint(
                fields=["project"], condition=Q(user=None), name="one_allowance_per_project"
            ),
        ]

    def __str__(self) -> str:
        return f"user {self.user} in project {self.project}" if self.user_id else f"project {self.project}"


class Consumption(models.Model):
    """A user's GPU-hours in a project, each worth less the older it is. The ledger keeps it."""

    project = models.ForeignKey(Project, models.CASCADE, related_name="+", db_index=False)
    user = models.ForeignKey(User, models.CASCADE, related_name="+")
    gpu_hours = models.FloatField()
    counted_until = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "user"], name="one_consumption_per_user")]

    def __str__(self) -> str:
        return f"consumption of {self.user_id} in {self.project_id}"
