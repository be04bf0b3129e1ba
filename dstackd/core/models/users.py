import hashlib
from uuid import uuid4

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import models
from django.db.models import Q
from django.utils import timezone

from dstackd.core.models.base import Subject, TargetKind


class GlobalRole(models.TextChoices):
    ADMIN = "admin"
    USER = "user"


class UserQuerySet(models.QuerySet["User"]):
    def existing(self) -> "UserQuerySet":
        return self.filter(deleted_at=None)


class User(Subject, AbstractBaseUser):
    """A person or a program. Its password is unusable, and is changed only to end its admin sessions."""

    KIND = TargetKind.USER
    USERNAME_FIELD = "name"

    email = models.EmailField(blank=True)
    global_role = models.CharField(max_length=16, choices=GlobalRole, default=GlobalRole.USER)
    is_active = models.BooleanField("active", default=True)
    ssh_public_key = models.TextField("SSH public key", editable=False)
    encrypted_ssh_private_key = models.TextField(editable=False)
    created_at = models.DateTimeField(default=timezone.now, editable=False)
    deleted_at = models.DateTimeField(null=True, editable=False)

    objects = UserQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["name"], condition=Q(deleted_at=None), name="one_user_per_name")
        ]

    @property
    def is_global_admin(self) -> bool:
        return self.global_role == GlobalRole.ADMIN

    @property
    def is_staff(self) -> bool:
        """Django's admin asks this, and the two below."""
        return self.is_active and self.is_global_admin

    def has_perm(self, perm: str, obj: object = None) -> bool:
        return self.is_staff

    def has_module_perms(self, app_label: str) -> bool:
        return self.is_staff


class Token(models.Model):
    """Only its digest is kept. A token is random, so a fast hash is enough, and can be looked up."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    digest = models.CharField(max_length=64, unique=True)
    created_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"token {self.id}"

    @staticmethod
    def digest_of(token: str) -> str:
        return hashlib.sha256(token.encode(errors="replace")).hexdigest()

    @classmethod
    def holder_of(cls, token: str) -> User | None:
        """The active user whom `token` stands for."""
        try:
            return User.objects.get(tokens__digest=cls.digest_of(token), is_active=True)
        except User.DoesNotExist:
            return None


class PublicKey(models.Model):
    """An SSH key of the user's own, beside the pair that the server made."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    user = models.ForeignKey(User, models.CASCADE, related_name="public_keys")
    name = models.CharField(max_length=200)
    type = models.CharField(max_length=64)
    key = models.TextField()
    fingerprint = models.CharField(max_length=64)
    added_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["user", "fingerprint"], name="one_row_per_public_key")]

    def __str__(self) -> str:
        return self.name
