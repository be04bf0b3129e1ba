from uuid import UUID

from django.db import models
from django.db.models import Q
from django.utils import timezone

from dstackd.core.encryption import decrypt
from dstackd.core.models.base import Subject, TargetKind
from dstackd.core.models.users import User


class ProjectRole(models.TextChoices):
    ADMIN = "admin"
    MANAGER = "manager"
    USER = "user"
    VIEWER = "viewer"


class ProjectQuerySet(models.QuerySet["Project"]):
    def existing(self) -> "ProjectQuerySet":
        return self.filter(deleted_at=None)


class Project(Subject):
    KIND = TargetKind.PROJECT

    owner = models.ForeignKey(User, models.PROTECT, related_name="owned_projects")
    is_public = models.BooleanField("public", default=False, help_text="Any user may see it and join it.")
    queue_duration = models.DurationField(
        null=True, editable=False, help_text="How long a run may wait for room without `retry`."
    )
    # The names of those that a plan asks for offers. It is here so that other projects pay no query for it.
    live_backends = models.JSONField(default=list, editable=False)
    created_at = models.DateTimeField(default=timezone.now, editable=False)
    deleted_at = models.DateTimeField(null=True, editable=False)

    objects = ProjectQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["name"], condition=Q(deleted_at=None), name="one_project_per_name"
            )
        ]

    @property
    def event_project_id(self) -> UUID:
        return self.id


class Member(models.Model):
    project = models.ForeignKey(Project, models.CASCADE, related_name="members", db_index=False)
    user = models.ForeignKey(User, models.CASCADE, related_name="memberships")
    role = models.CharField(max_length=16, choices=ProjectRole, default=ProjectRole.USER)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "user"], name="one_membership_per_user")]

    def __str__(self) -> str:
        return f"{self.user} in {self.project}"


class Secret(Subject):
    KIND = TargetKind.SECRET

    project = models.ForeignKey(Project, models.CASCADE, related_name="secrets", db_index=False)
    encrypted_value = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "name"], name="one_secret_per_name")]

    @property
    def value(self) -> str:
        return decrypt(self.encrypted_value)
