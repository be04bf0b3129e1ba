from urllib.parse import urlsplit
from uuid import uuid4

from cryptography.fernet import InvalidToken
from django.db import models
from django.db.models import Q
from django.utils import timezone

from dstackd.core.encryption import decrypt
from dstackd.core.models import Project


class Format(models.TextChoices):
    JSON = "json", "JSON"
    SLACK = "slack", "Slack"


class DeliveryStatus(models.TextChoices):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


class Webhook(models.Model):
    """Where a project's events are sent or, with no project, the whole server's."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    project = models.ForeignKey(Project, models.PROTECT, null=True, related_name="webhooks")
    name = models.CharField(max_length=60)
    encrypted_url = models.TextField()  # Slack's, for one, is a credential.
    encrypted_secret = models.TextField()
    encrypted_former_secret = models.TextField(blank=True)
    rotated_at = models.DateTimeField(null=True)
    format = models.CharField(max_length=16, choices=Format, default=Format.JSON.value)
    kinds = models.JSONField(default=list)
    statuses = models.JSONField(default=list)
    is_active = models.BooleanField("active", default=True)
    starts_after = models.BigIntegerField(help_text="The id of the last event target before it was active.")

    failures = models.PositiveIntegerField(default=0, help_text="Times in a row that it was out of service.")
    resume_at = models.DateTimeField(default=timezone.now, help_text="It is sent nothing before that.")
    attempted_at = models.DateTimeField(null=True)
    error = models.TextField("last error", blank=True)
    dropped = models.PositiveBigIntegerField(default=0, help_text="Deliveries that a full backlog lost.")
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["project", "name"], name="one_webhook_per_name"),
            models.UniqueConstraint(
                fields=["name"], condition=Q(project=None), name="one_server_webhook_per_name"
            ),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def origin(self) -> str:
        """The part of its URL that may be shown."""
        try:
            url = urlsplit(decrypt(self.encrypted_url))
        except InvalidToken:  # It must still be listed, to be mended or deleted.
            return "(unreadable)"
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}"


class Delivery(models.Model):
    """One event for one webhook. It has its own copy, so events may be pruned meanwhile."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    webhook = models.ForeignKey(Webhook, models.CASCADE, related_name="deliveries", db_index=False)
    event_id = models.UUIDField("webhook-id")
    payload = models.JSONField()
    status = models.CharField(max_length=16, choices=DeliveryStatus, default=DeliveryStatus.PENDING.value)
    attempts = models.PositiveSmallIntegerField(default=0)
    response_status = models.PositiveSmallIntegerField(null=True)
    error = models.TextField(blank=True)
    created_at = models.DateTimeField("event time")
    attempted_at = models.DateTimeField("last attempt", null=True)
    due_at = models.DateTimeField("next attempt", null=True, help_text="Set while it is pending.")

    class Meta:
        verbose_name_plural = "deliveries"
        constraints = [models.UniqueConstraint(fields=["webhook", "event_id"], name="one_delivery_per_event")]
        indexes = [
            models.Index(fields=["webhook", "created_at", "id"], name="deliveries_of_webhook"),
            models.Index(fields=["created_at", "id"], name="deliveries_by_time"),
            models.Index(
                fields=["webhook", "due_at"], condition=Q(due_at__isnull=False), name="deliveries_due"
            ),
        ]

    def __str__(self) -> str:
        return str(self.payload["type"])


class Bookmark(models.Model):
    """How far the event targets have been read. There is one row."""

    last_id = models.BigIntegerField(default=0)
    gaps = models.JSONField(default=list, help_text="Ids below it that may yet be committed.")

    def __str__(self) -> str:
        return f"after {self.last_id}"
