from django.db import models
from django.db.models import Q
from django.utils import timezone

from dstackd.core.models import Project, Subject, TargetKind


class AccountQuerySet(models.QuerySet["Account"]):
    def existing(self) -> "AccountQuerySet":
        return self.filter(deleted_at=None)


class Account(Subject):
    """A backend as one project has configured it. Its name is the backend's type."""

    KIND = TargetKind.BACKEND

    project = models.ForeignKey(Project, models.PROTECT, related_name="accounts")
    encrypted_config = models.TextField()
    provider_id = models.CharField(max_length=200, help_text="The provider's name for the account.")
    created_at = models.DateTimeField(default=timezone.now)
    deleted_at = models.DateTimeField(null=True)

    objects = AccountQuerySet.as_manager()

    class Meta:
        verbose_name = "backend"
        constraints = [
            models.UniqueConstraint(
                fields=["project", "name"], condition=Q(deleted_at=None), name="one_backend_per_type"
            )
        ]
