import json
from typing import Any

from django.db import models
from django.db.models import Q
from django.utils import timezone

from dstackd.core.encryption import decrypt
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

    @property
    def config(self) -> dict[str, Any]:
        """With its secrets. Reading it imports no SDK."""
        config: dict[str, Any] = json.loads(decrypt(self.encrypted_config))
        return config


class Stock(models.Model):
    """What an account can launch, as last surveyed. Apart from `Account`, since it is large."""

    account = models.OneToOneField(Account, models.CASCADE, primary_key=True, related_name="stock")
    packed_listings = models.BinaryField(default=b"")
    digest = models.CharField(max_length=64, blank=True)  # Empty with no listings.
    listing_count = models.PositiveIntegerField(default=0)
    inquiries = models.JSONField(default=dict)  # What is known of reservations, by the name asked for.
    takes_searches = models.BooleanField(default=False)
    questions = models.JSONField(default=dict)  # What a live backend has lately been asked for offers.
    trouble = models.TextField(blank=True)
    failures = models.PositiveIntegerField(default=0)  # Surveys in a row that failed, if only in part.
    surveyed_at = models.DateTimeField(null=True)  # When the provider last answered one.
    due_at = models.DateTimeField(default=timezone.now)

    def __str__(self) -> str:
        return f"stock of {self.account_id}"


class CatalogueCopy(models.Model):
    """One provider's part of the price catalogue, as last read without fault."""

    provider = models.CharField(max_length=40, primary_key=True)
    source = models.CharField(max_length=64)  # A digest of where it was last looked for.
    version = models.CharField(max_length=100, blank=True)
    packed_text = models.BinaryField()
    digest = models.CharField(max_length=64)
    skipped = models.PositiveIntegerField()
    trouble = models.TextField(blank=True)
    fetched_at = models.DateTimeField()
    due_at = models.DateTimeField()

    def __str__(self) -> str:
        return f"prices of {self.provider}"
