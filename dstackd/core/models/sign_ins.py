from django.db import models
from django.utils import timezone

from dstackd.core.models.users import User

MAX_SUBJECT_LENGTH = 255  # OpenID Connect Core, section 2.


class Identity(models.Model):
    """Who a user is at an OpenID provider. Unlike an e-mail address, a subject never changes hands."""

    user = models.ForeignKey(User, models.CASCADE, related_name="identities", db_index=False)
    issuer = models.TextField()
    subject = models.CharField(max_length=MAX_SUBJECT_LENGTH)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["issuer", "subject"], name="one_user_per_identity"),
            models.UniqueConstraint(fields=["user", "issuer"], name="one_identity_per_issuer"),
        ]

    def __str__(self) -> str:
        return f"{self.subject} at {self.issuer}"


class SignInAttempt(models.Model):
    """One that has failed, or is being checked."""

    source = models.CharField(max_length=64, db_index=True)
    name_digest = models.CharField(max_length=64, db_index=True)  # People paste tokens in the wrong field.
    made_at = models.DateTimeField(default=timezone.now, db_index=True)

    def __str__(self) -> str:
        return f"attempt from {self.source}"
