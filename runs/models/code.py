from functools import cached_property
from uuid import uuid4

from django.db import models

from dstackd.core.encryption import decrypt
from dstackd.core.models import Project, User
from fleets.models import Blob
from runs.specs.code import RepoCreds

DEFAULT_REPO_NAME = "none"  # The client's name for having no repo. Every project knows it.


class Repo(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    project = models.ForeignKey(Project, models.CASCADE, related_name="repos", db_index=False)
    name = models.CharField(max_length=200, help_text="The client's `repo_id`.")
    info = models.JSONField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["project", "name"], name="one_repo_per_name")]

    def __str__(self) -> str:
        return self.name


class RepoLogin(models.Model):
    """How one user reaches a remote repo. Even a public one has an address."""

    repo = models.ForeignKey(Repo, models.CASCADE, related_name="logins", db_index=False)
    user = models.ForeignKey(User, models.CASCADE, related_name="+")
    encrypted_creds = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["repo", "user"], name="one_login_per_user")]

    def __str__(self) -> str:
        return f"login of {self.user_id} for {self.repo_id}"

    @cached_property
    def creds(self) -> RepoCreds:
        return RepoCreds.model_validate_json(decrypt(self.encrypted_creds))


class Upload(models.Model):
    """Proof that a user has a blob's bytes, and so may give them to a run."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    user = models.ForeignKey(User, models.CASCADE, related_name="+", db_index=False)
    blob = models.ForeignKey(Blob, models.PROTECT, related_name="+")
    used_at = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "blob"], name="one_upload_per_blob")]

    def __str__(self) -> str:
        return f"upload {self.id}"
