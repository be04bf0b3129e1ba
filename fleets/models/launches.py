import json
from dataclasses import replace
from datetime import datetime, timedelta
from uuid import uuid4

from django.db import models
from django.db.models import Q
from pydantic import TypeAdapter

from backends.models import Account
from backends.offers import Offer
from backends.protocol import Ticket
from dstackd.core.encryption import decrypt, encrypt
from fleets.models.machines import Fleet, Instance

_TICKET = TypeAdapter(Ticket)


class PlacementGroup(models.Model):
    """Committed before the cloud is asked for it, and removed once the cloud has none."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="placement_groups")
    account = models.ForeignKey(Account, models.PROTECT, related_name="placement_groups")
    region = models.CharField(max_length=64)
    fabric = models.CharField(max_length=64, blank=True)
    due_at = models.DateTimeField(null=True, help_text="Set once it is unused: when to try deleting it.")
    failure = models.TextField(blank=True, help_text="Why the latest try failed.")

    def __str__(self) -> str:
        return f"dstackd-{self.id.hex}"


class LaunchQuerySet(models.QuerySet["Launch"]):
    def open(self) -> "LaunchQuerySet":
        return self.filter(closed_at=None)


class Launch(models.Model):
    """One try at getting a machine for an instance. Its id is the idempotency key, and tags the machine.

    It is committed before the cloud is called, and stays open for as long as a machine may exist.
    The instances of a compute group each have one, with the same ticket and `machine_id`.
    Whoever writes it holds its instance's row.
    """

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    instance = models.ForeignKey(Instance, models.PROTECT, related_name="launches")
    account = models.ForeignKey(Account, models.PROTECT, related_name="launches")
    placement_group = models.ForeignKey(PlacementGroup, models.SET_NULL, null=True, related_name="launches")
    fabric = models.CharField(
        max_length=64, blank=True, help_text="Of its placement group, which may be gone."
    )
    group_size = models.PositiveIntegerField(null=True, help_text="If its ticket is for a compute group.")
    offer_data = models.JSONField("offer")
    ticket_data = models.JSONField(null=True, help_text="Empty if it could not be prepared.")
    encrypted_secrets = models.TextField(blank=True, help_text="The ticket's.")
    encrypted_key = models.TextField(blank=True)
    created_at = models.DateTimeField()

    unsettled_calls = models.PositiveSmallIntegerField(default=0, help_text="Each may have made the machine.")
    called_at = models.DateTimeField(null=True)
    machine_id = models.CharField(max_length=255, blank=True)
    checked_at = models.DateTimeField()
    waited = models.DurationField(default=timedelta, help_text="For the machine, while the server was up.")

    failure = models.TextField(blank=True, help_text="Why its machine is not, or no longer, to be used.")
    failure_kind = models.CharField(max_length=16, blank=True)
    shunned_until = models.DateTimeField(null=True, help_text="Until then, nobody tries its offer there.")
    closed_at = models.DateTimeField(null=True)

    objects = LaunchQuerySet.as_manager()

    class Meta:
        verbose_name_plural = "launches"
        constraints = [
            models.UniqueConstraint(
                fields=["instance"], condition=Q(closed_at=None), name="one_open_launch_per_instance"
            )
        ]
        indexes = [
            models.Index(
                fields=["shunned_until"], condition=Q(shunned_until__isnull=False), name="shortages"
            ),
            models.Index(fields=["closed_at"], name="launches_by_end"),
        ]

    def __str__(self) -> str:
        return f"launch {self.id}"

    @property
    def offer(self) -> Offer:
        return Instance.read_offer(self.offer_data)

    @property
    def ticket(self) -> Ticket:
        secrets = json.loads(decrypt(self.encrypted_secrets)) if self.encrypted_secrets else {}
        return replace(_TICKET.validate_python(self.ticket_data), secrets=secrets)

    @ticket.setter
    def ticket(self, ticket: Ticket) -> None:
        self.ticket_data = _TICKET.dump_python(ticket, mode="json", exclude={"secrets"})
        self.encrypted_secrets = encrypt(json.dumps(dict(ticket.secrets))) if ticket.secrets else ""

    def close(self, now: datetime) -> None:
        """The caller saves it."""
        self.closed_at, self.encrypted_key, self.encrypted_secrets = now, "", ""
