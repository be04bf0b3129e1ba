"""What a project or one of its users may take of the machines, and what each has taken lately."""

from datetime import datetime

from django.db import models
from django.db.models import Q

from dstackd.core.models.base import Subject, choices_of
from dstackd.core.models.projects import Project
from dstackd.core.models.users import User
from dstackd.core.specs.sharing import DEFAULT_WARNING_PERCENT, Discipline, month_of


class AllowanceQuerySet(models.QuerySet["Allowance"]):
    def budgeted(self) -> "AllowanceQuerySet":
        return self.filter(monthly_budget__isnull=False, project__deleted_at=None)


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
    warn_at_percent = models.PositiveSmallIntegerField(default=DEFAULT_WARNING_PERCENT)
    stops_at_budget = models.BooleanField(default=False, help_text="Its running cloud work.")

    # Only a project's count.
    discipline = models.CharField(
        max_length=16, choices=choices_of(Discipline), default=Discipline.BACKFILL.value
    )
    shares_fairly = models.BooleanField(default=False, help_text="Among its users.")
    may_borrow = models.BooleanField(default=False, help_text="Idle quota, for preemptible runs.")

    # The ledger keeps these two, where there is a budget.
    spent = models.FloatField(default=0, editable=False, help_text="In the month of `spent_until`.")
    spent_until = models.DateTimeField(null=True, editable=False)
    # The month whose event is recorded, for as long as its cause lasts.
    warned_in = models.DateField(null=True, editable=False)
    exhausted_in = models.DateField(null=True, editable=False)

    objects = AllowanceQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["project", "user"], name="one_allowance_per_user"),
            models.UniqueConstraint(
                fields=["project"], condition=Q(user=None), name="one_allowance_per_project"
            ),
        ]

    def __str__(self) -> str:
        return f"user {self.user} in project {self.project}" if self.user_id else f"project {self.project}"

    @property
    def subjects(self) -> list[Subject]:
        """What its events are about."""
        return [self.project, self.user] if self.user else [self.project]

    def spent_in_month(self, now: datetime) -> float:
        """In the UTC month of `now`. The ledger is a minute or two behind."""
        return self.spent if self.spent_until and month_of(self.spent_until) == month_of(now) else 0.0

    def money_left(self, now: datetime) -> float | None:
        """None without a budget, and never below zero."""
        if self.monthly_budget is None:
            return None
        return max(self.monthly_budget - self.spent_in_month(now), 0.0)

    def has_spent(self, percent: int, now: datetime) -> bool:
        budget = self.monthly_budget
        return budget is not None and self.spent_in_month(now) >= budget * (percent / 100)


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
