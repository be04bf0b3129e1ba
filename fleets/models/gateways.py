"""Gateways, and what each is to serve."""

from datetime import timedelta
from functools import cached_property

from django.db import models
from django.db.models import Q
from django.utils import timezone

from backends.models import Account
from dstackd.core.models import Project, Stateful, TargetKind, User
from dstackd.core.models.base import choices_of
from fleets.models.allocations import Allocation
from fleets.models.machines import Fleet
from fleets.specs.gateway import AcmCertificate, GatewayConfiguration
from fleets.statuses import GATEWAY_STEPS, Desired, GatewayStatus

# Of upstreams. The port is about to be another job's, whatever the gateway still believes.
REPLICA_IS_GONE = Q(is_wanted=False) & ~Q(
    allocation__desired__in=(Desired.HOLD, Desired.RUN), allocation__ending="", allocation__released_at=None
)


class GatewayQuerySet(models.QuerySet["Gateway"]):
    def existing(self) -> "GatewayQuerySet":
        return self.filter(deleted_at=None)

    def locked(self) -> "GatewayQuerySet":
        """Before its fleet and its instance."""
        return self.order_by("id").select_for_update(no_key=True, of=["self"])


class Gateway(Stateful):
    """Its id is also the token of its load balancer, and so is committed before that is asked for."""

    KIND = TargetKind.GATEWAY
    STEPS = GATEWAY_STEPS

    project = models.ForeignKey(Project, models.PROTECT, related_name="gateways")
    account = models.ForeignKey(Account, models.PROTECT, related_name="gateways", verbose_name="backend")
    user = models.ForeignKey(User, models.PROTECT, related_name="+")
    fleet = models.OneToOneField(Fleet, models.PROTECT, help_text="Hidden. It has the gateway's machine.")
    spec = models.JSONField()
    given_spec = models.JSONField(null=True, help_text="As its user gave it, if a policy changed it.")
    region = models.CharField(max_length=64)
    is_default = models.BooleanField("default", default=False)
    status = models.CharField(
        max_length=16, choices=choices_of(GatewayStatus), default=GatewayStatus.SUBMITTED.value
    )
    status_message = models.TextField(blank=True)
    is_deleting = models.BooleanField(default=False)
    created_at = models.DateTimeField(default=timezone.now)
    deleted_at = models.DateTimeField(null=True)

    address = models.CharField(max_length=255, blank=True, help_text="What its domain must resolve to.")
    former_address = models.CharField(max_length=255, blank=True)
    serving_id = models.UUIDField(null=True, help_text="The latest instance that was set up whole.")
    set_up_for = models.DurationField(default=timedelta, help_text="So far, on an instance that is not.")

    # Written apart from the version.
    due_at = models.DateTimeField(null=True)
    checked_at = models.DateTimeField(default=timezone.now)
    reported_at = models.DateTimeField(null=True, help_text="When its keeper's counts last arrived.")
    generation = models.PositiveBigIntegerField(default=0, help_text="Of the latest plan for its keeper.")

    objects = GatewayQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["project", "name"], condition=Q(deleted_at=None), name="one_gateway_per_name"
            )
        ]
        indexes = [models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="gateways_due")]

    @cached_property
    def configuration(self) -> GatewayConfiguration:
        return GatewayConfiguration.model_validate(self.spec)

    @property
    def is_balanced(self) -> bool:
        return isinstance(self.configuration.certificate, AcmCertificate)


class Site(models.Model):
    """A service on a gateway, under its owner's id. Only the gateway's loop writes the observed columns."""

    id = models.UUIDField(primary_key=True, editable=False)
    gateway = models.ForeignKey(Gateway, models.PROTECT, related_name="sites")
    name = models.CharField(max_length=200)
    domain = models.CharField(max_length=255)
    https = models.BooleanField("HTTPS")
    auth = models.BooleanField()
    rate_limits = models.JSONField()
    model = models.JSONField(null=True)
    created_at = models.DateTimeField(default=timezone.now)
    can_wake = models.BooleanField(default=True, help_text="Whether a request is to wait for a replica.")
    why_unready = models.TextField(blank=True, help_text="What a request that finds no replica is told.")

    was_ready = models.BooleanField(default=False)
    problem = models.TextField(blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["gateway", "name"], name="one_site_per_name")]

    def __str__(self) -> str:
        return f"{self.name}.{self.domain}"

    @property
    def url(self) -> str:
        return f"{'https' if self.https else 'http'}://{self}"


class Upstream(models.Model):
    """A replica's place on a gateway. It stays until its key is off its host, and so may outlive its site."""

    allocation = models.OneToOneField(Allocation, models.CASCADE, primary_key=True, related_name="+")
    gateway = models.ForeignKey(Gateway, models.PROTECT, related_name="upstreams")
    owner_id = models.UUIDField(db_index=True)
    is_wanted = models.BooleanField(default=True)

    encrypted_key = models.TextField(blank=True, help_text="Committed before any host is told of it.")
    hops = models.JSONField(null=True, help_text="The way to it, once every hop accepts the key.")
    is_serving = models.BooleanField(default=False)
    has_left = models.BooleanField(default=False)
    problem = models.TextField(blank=True)
    failing_for = models.DurationField(default=timedelta)
    has_failed = models.BooleanField(default=False)
    retry_at = models.DateTimeField(null=True, help_text="For taking the key off a host that did not answer.")

    def __str__(self) -> str:
        return f"upstream {self.allocation_id}"
