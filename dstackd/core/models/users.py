import hashlib
from datetime import datetime, timedelta
from uuid import uuid4

from django.contrib.auth.base_user import AbstractBaseUser
from django.db import models, transaction
from django.db.models import Q
from django.utils import timezone

from dstackd.core.models.base import Subject, TargetKind
from dstackd.core.prepared import prepared

DEFAULT_TOKEN_NAME = "default"
MAX_TOKEN_NAME_LENGTH = 100
LAST_USE_PRECISION = timedelta(minutes=10)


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

    # The token behind this request or its session. Those that the user makes meanwhile cannot outlast it.
    presented_token: "Token | None" = None

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["name"], condition=Q(deleted_at=None), name="one_user_per_name")
        ]

    @property
    def is_global_admin(self) -> bool:
        return self.global_role == GlobalRole.ADMIN

    @property
    def is_staff(self) -> bool:
        """Django's admin asks this, and the two below. Its pages for members check their roles themselves."""
        return self.is_active

    def has_perm(self, perm: str, obj: object = None) -> bool:
        return self.is_active and self.is_global_admin

    def has_module_perms(self, app_label: str) -> bool:
        return self.is_active and self.is_global_admin


class TokenQuerySet(models.QuerySet["Token"]):
    def unexpired(self, now: datetime | None = None) -> "TokenQuerySet":
        return self.filter(Q(expires_at=None) | Q(expires_at__gt=now or timezone.now()))

    def working(self, now: datetime | None = None) -> "TokenQuerySet":
        return self.unexpired(now).filter(user__is_active=True)


class Token(models.Model):
    """Only its digest is kept. A token is random, so a fast hash is enough, and can be looked up."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    user = models.ForeignKey(User, models.CASCADE, related_name="tokens")
    name = models.CharField(max_length=MAX_TOKEN_NAME_LENGTH, default=DEFAULT_TOKEN_NAME)
    digest = models.CharField(max_length=64, unique=True)
    # The nearest unrevoked one of the tokens that led to its making. `origin` says it in words, and stays.
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")
    origin = models.TextField(default="")
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField(null=True)
    last_used_at = models.DateTimeField(null=True)

    objects = TokenQuerySet.as_manager()

    def __str__(self) -> str:
        return self.name

    @property
    def is_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= timezone.now()

    @staticmethod
    def digest_of(token: str) -> str:
        return hashlib.sha256(token.encode(errors="replace")).hexdigest()

    @classmethod
    def holder_of(cls, token: str) -> User | None:
        """The active user whom `token` stands for, with it as their `presented_token`."""
        for row in _working_tokens(cls.digest_of(token), timezone.now()):
            row.user.presented_token = row
            return row.user
        return None

    def note_use(self) -> None:
        now = timezone.now()
        if self.last_used_at is None or now - self.last_used_at >= LAST_USE_PRECISION:
            own = Token.objects.filter(id=self.id, last_used_at=self.last_used_at)
            self.last_used_at = now
            # Robust, so that a database that takes no writes still serves reads.
            transaction.on_commit(lambda: own.update(last_used_at=now), robust=True)


@prepared
def _working_tokens(digest: str, now: datetime) -> TokenQuerySet:
    return Token.objects.working(now).select_related("user").filter(digest=digest)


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
