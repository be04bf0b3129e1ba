"""Volumes, and their attachments to instances. Whoever writes any of these rows holds the volume's."""

from datetime import datetime, timedelta

from django.db import models
from django.db.models import Q
from django.utils import timezone
from pydantic import TypeAdapter

from backends.models import Account
from dstackd.core.models import Project, Stateful, TargetKind, User
from dstackd.core.models.base import choices_of
from fleets.models.allocations import Allocation
from fleets.models.machines import Instance
from fleets.specs.volume import RegionalVolumeConfiguration
from fleets.statuses import VOLUME_STEPS, AttachmentStatus, VolumeStatus

_CONFIGURATION = TypeAdapter[RegionalVolumeConfiguration](RegionalVolumeConfiguration)


class VolumeQuerySet(models.QuerySet["Volume"]):
    def existing(self) -> "VolumeQuerySet":
        """With those that are being deleted, until the provider confirms it."""
        return self.filter(deleted_at=None)

    def locked(self, *, skip_held: bool = False) -> "VolumeQuerySet":
        return self.order_by("id").select_for_update(no_key=True, of=["self"], skip_locked=skip_held)


class Volume(Stateful):
    """A disk in a cloud. Its id is the idempotency key of its creation, and tags the disk."""

    KIND = TargetKind.VOLUME
    STEPS = VOLUME_STEPS

    project = models.ForeignKey(Project, models.PROTECT, related_name="volumes")
    account = models.ForeignKey(Account, models.PROTECT, related_name="volumes", verbose_name="backend")
    user = models.ForeignKey(User, models.PROTECT, related_name="+")
    status = models.CharField(
        max_length=16, choices=choices_of(VolumeStatus), default=VolumeStatus.SUBMITTED.value
    )
    status_message = models.TextField(blank=True, help_text="Why it failed, or what holds it up.")
    spec = models.JSONField()
    given_spec = models.JSONField(null=True, help_text="As its user gave it, if a policy changed it.")
    is_external = models.BooleanField("registered", default=False, help_text="Its disk is never deleted.")
    is_deleting = models.BooleanField("being deleted", default=False)
    was_used = models.BooleanField(default=False, help_text="A job has run with it.")
    is_for_containers = models.BooleanField(default=False, help_text="It is mounted, and never attached.")
    is_shared = models.BooleanField(default=False, help_text="Several instances can mount it at once.")

    region = models.CharField(max_length=255, blank=True)
    disk_kind = models.CharField(max_length=64, blank=True, help_text="Not every machine takes every kind.")
    zone = models.CharField(max_length=64, blank=True, help_text="Set before its disk is asked for.")
    is_zoneless = models.BooleanField(default=False, help_text="In place of a zone, where there are none.")
    disk_id = models.CharField(max_length=255, blank=True)
    size_gb = models.PositiveIntegerField("size in GB", null=True)
    price = models.FloatField(null=True, help_text="In dollars an hour.")
    machine_id = models.CharField(max_length=255, blank=True, help_text="The last that it was asked onto.")

    created_at = models.DateTimeField(default=timezone.now)
    processed_at = models.DateTimeField(default=timezone.now)
    idle_since = models.DateTimeField(null=True, help_text="Or, if it is being deleted, since when.")
    deleted_at = models.DateTimeField(null=True)
    due_at = models.DateTimeField(null=True)
    unsettled_until = models.DateTimeField(
        null=True, help_text="Until then, a call to create or attach it may still show its effect."
    )

    objects = VolumeQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["project", "name"], condition=Q(deleted_at=None), name="one_volume_per_name"
            )
        ]
        indexes = [models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="volumes_due")]

    @property
    def configuration(self) -> RegionalVolumeConfiguration:
        return _CONFIGURATION.validate_python(self.spec)

    @property
    def may_own_disk(self) -> bool:
        return (bool(self.zone) or self.is_zoneless) and not self.is_external

    @property
    def clean_up_at(self) -> datetime | None:
        """As in dstack, a duration of 0 means never."""
        seconds = self.configuration.auto_cleanup_duration or 0
        return self.idle_since + timedelta(seconds=seconds) if self.idle_since and seconds > 0 else None

    @property
    def trouble(self) -> str | None:
        """Why it gets no jobs. Completes "the volume ..."."""
        if self.is_deleting:
            return "is being deleted"
        if self.status == VolumeStatus.FAILED:
            return f"has failed: {self.status_message.rstrip('.')}"
        return None if self.status == VolumeStatus.ACTIVE else "is not active yet"

    def cost(self, now: datetime) -> float:
        hours = ((self.deleted_at or now) - self.created_at) / timedelta(hours=1)
        return round((self.price or 0.0) * hours, 4)


class Attachment(models.Model):
    """Committed before the disk is attached, and removed once the provider shows it detached."""

    volume = models.OneToOneField(Volume, models.PROTECT, primary_key=True, related_name="attachment")
    instance = models.ForeignKey(Instance, models.PROTECT, related_name="attachments")
    status = models.CharField(
        max_length=16, choices=choices_of(AttachmentStatus), default=AttachmentStatus.ATTACHING.value
    )
    since = models.DateTimeField(default=timezone.now, help_text="When it took its status.")
    devices = models.JSONField(default=list, help_text="Empty unless it is attached.")
    force_at = models.DateTimeField(null=True, help_text="From then on, it is detached by force.")

    def __str__(self) -> str:
        return f"volume {self.volume_id} on instance {self.instance_id}"


class Mounting(models.Model):
    """Committed with an instance that may be a container with this volume. It outlasts that container."""

    volume = models.ForeignKey(Volume, models.PROTECT, related_name="mountings")
    instance = models.ForeignKey(Instance, models.PROTECT, related_name="mountings")

    def __str__(self) -> str:
        return f"volume {self.volume_id} in instance {self.instance_id}"


class VolumeClaim(models.Model):
    """An allocation uses the attachment or, if that is detaching, waits for its end."""

    attachment = models.ForeignKey(Attachment, models.CASCADE, related_name="claims")
    allocation = models.ForeignKey(Allocation, models.CASCADE, related_name="volume_claims", db_index=False)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["allocation", "attachment"], name="one_claim_per_volume")
        ]

    def __str__(self) -> str:
        return f"claim of allocation {self.allocation_id} on volume {self.attachment_id}"
