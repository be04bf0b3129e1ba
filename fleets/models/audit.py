"""What the cloud audit has found."""

from datetime import datetime, timedelta
from typing import NamedTuple
from uuid import UUID, uuid4

from django.conf import settings
from django.db import models
from django.db.models import Exists, OuterRef, Q

from backends.models import Account
from backends.protocol import ResourceKind
from dstackd.core.models.base import choices_of
from fleets.decisions.audit import Key, OrphanStatus, Outcome, decide_removal_time


class Audit(models.Model):
    """How an account's latest audit went."""

    account = models.OneToOneField(Account, models.PROTECT, primary_key=True, related_name="audit")
    tried_at = models.DateTimeField(null=True)
    whole_at = models.DateTimeField(null=True, help_text="When every region last answered.")
    error = models.TextField(blank=True)
    missing_volume_ids = models.JSONField(default=list)

    def __str__(self) -> str:
        return f"audit of {self.account_id}"

    @classmethod
    def of(cls, account: Account) -> "Audit":
        """An empty one, if it has had none."""
        return getattr(account, "audit", None) or cls(account_id=account.id)


class AuditedAccount(Account):
    """Gives the admin a page of audits that also has the accounts which have had none."""

    class Meta:
        proxy = True
        verbose_name = "audit"


class Totals(NamedTuple):
    total_count: int
    unpriced_count: int
    price: float  # In dollars an hour.
    cost: float


class OrphanQuerySet(models.QuerySet["Orphan"]):
    def open(self) -> "OrphanQuerySet":
        return self.filter(closed_at=None)

    def at_provider_of(self, account: Account) -> "OrphanQuerySet":
        return self.filter(backend=account.name, provider_id=account.provider_id)

    def shown_to(self, project_id: UUID) -> "OrphanQuerySet":
        """The project's own, and those of unknown origin in its provider accounts."""
        signed_in = Account.objects.existing().filter(
            project=project_id, name=OuterRef("backend"), provider_id=OuterRef("provider_id")
        )
        return self.filter(
            Q(is_traced=True, account__project=project_id) | Q(Exists(signed_in), is_traced=False)
        )

    def locked(self) -> "OrphanQuerySet":
        return self.order_by("id").select_for_update(no_key=True, of=["self"])

    def totals(self, now: datetime) -> Totals:
        """Of the open ones."""
        rows = list(self.open())
        prices = [row.price for row in rows if row.price is not None]
        cost = sum(row.cost_at(now) for row in rows)
        return Totals(len(rows), len(rows) - len(prices), round(sum(prices), 4), round(cost, 4))


class Orphan(models.Model):
    """Something in a provider account that carries this server's id, and that the database does not own.

    A resource has one row, however many projects see it and however often it drops out of sight.
    Whoever writes the row holds it.
    """

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    account = models.ForeignKey(Account, models.PROTECT, related_name="orphans")
    is_traced = models.BooleanField(
        "origin known", help_text="Its project made it. Otherwise that project only came across it."
    )

    backend = models.CharField(max_length=200)
    provider_id = models.CharField("provider account", max_length=200)
    kind = models.CharField(max_length=16, choices=choices_of(ResourceKind))
    region = models.CharField(max_length=255)  # On Kubernetes a context, which may be an ARN.
    zone = models.CharField(max_length=64, blank=True)
    resource_id = models.CharField(max_length=255)
    token = models.UUIDField(null=True)
    instance_type = models.CharField(max_length=200, blank=True)
    is_stopped = models.BooleanField("stopped", default=False)

    created_at = models.DateTimeField("found at")
    seen_at = models.DateTimeField()
    price = models.FloatField(null=True, help_text="In dollars an hour. Empty if unknown.")
    cost = models.FloatField(default=0, help_text="In dollars, until it was last seen or closed.")

    status = models.CharField(
        max_length=16, choices=choices_of(OrphanStatus), default=OrphanStatus.FOUND.value
    )
    called_at = models.DateTimeField(null=True, help_text="When its provider was last asked to remove it.")
    error = models.TextField(blank=True, help_text="Why the last removal failed.")
    outcome = models.CharField(max_length=16, choices=choices_of(Outcome), blank=True)
    closed_at = models.DateTimeField(null=True)

    objects = OrphanQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["backend", "provider_id", "resource_id", "kind", "region", "zone"],
                name="one_orphan_per_resource",
            )
        ]
        indexes = [
            models.Index(fields=["backend", "provider_id"], condition=Q(closed_at=None), name="open_orphans")
        ]

    def __str__(self) -> str:
        return f"{self.kind} {self.resource_id} in {self.zone or self.region}"

    @property
    def key(self) -> Key:
        return Key(ResourceKind(self.kind), self.region, self.zone or None, self.resource_id)

    @property
    def state(self) -> str:
        return self.outcome or self.status

    @property
    def is_leaving(self) -> bool:
        """Its provider has been asked to remove it, and has not refused."""
        return self.called_at is not None and not self.error

    @property
    def remove_at(self) -> datetime | None:
        """Not stored, so that a longer grace period also protects what has been found already."""
        if self.closed_at is not None:
            return None
        status = OrphanStatus(self.status)
        return decide_removal_time(ResourceKind(self.kind), status, self.created_at, settings.ORPHAN_GRACE)

    def cost_at(self, now: datetime) -> float:
        hours = 0 if self.closed_at else max(0, (now - self.seen_at) / timedelta(hours=1))
        return self.cost + (self.price or 0) * hours
