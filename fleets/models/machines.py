from datetime import timedelta
from functools import cached_property
from typing import Any
from uuid import UUID, uuid4

from django.db import models
from django.db.models import Q
from django.db.models.functions import Now
from django.utils import timezone
from pydantic import TypeAdapter

from backends.offers import Offer
from dstackd.core.encryption import decrypt
from dstackd.core.models import Project, Stateful, TargetKind
from dstackd.core.models.base import choices_of
from dstackd.core.text import as_sentences
from fleets.decisions.requisitions import Requisition, Terms
from fleets.specs.fleet import FleetSpec
from fleets.ssh.hosts import Route
from fleets.statuses import FLEET_STEPS, INSTANCE_STEPS, CordonState, FleetStatus, Health, InstanceStatus

LEASE_TTL = timedelta(seconds=8)

_IN_SERVICE = ~Q(status__in=["terminating", "terminated"])
_OFFER = TypeAdapter(Offer)


def _read_route(encrypted: str) -> Route:
    return Route.model_validate_json(decrypt(encrypted))


class FleetKind(models.TextChoices):
    LOCAL = "local"
    SSH = "ssh", "SSH"
    CLOUD = "cloud"
    GATEWAY = "gateway"  # It holds a gateway's machine, and takes no work.


class FleetQuerySet(models.QuerySet["Fleet"]):
    def existing(self) -> "FleetQuerySet":
        return self.exclude(status=FleetStatus.TERMINATED)

    def listed(self) -> "FleetQuerySet":
        return self.exclude(kind=FleetKind.GATEWAY)

    def locked(self) -> "FleetQuerySet":
        """Before any of its instances. Whoever adds an instance holds it."""
        return self.order_by("id").select_for_update(no_key=True, of=["self"])


class Fleet(Stateful):
    KIND = TargetKind.FLEET
    STEPS = FLEET_STEPS

    project = models.ForeignKey(Project, models.PROTECT, related_name="fleets")
    kind = models.CharField(max_length=16, choices=FleetKind)
    status = models.CharField(
        max_length=16, choices=choices_of(FleetStatus), default=FleetStatus.ACTIVE.value
    )
    spec = models.JSONField()
    is_cluster = models.BooleanField("cluster", default=False)
    created_at = models.DateTimeField(default=timezone.now)
    due_at = models.DateTimeField(null=True)

    is_autocreated = models.BooleanField("auto-created", default=False)
    top_up_count = models.PositiveIntegerField(
        default=0, help_text="Top-ups in a row. It sets the next pause."
    )
    top_up_at = models.DateTimeField(null=True)
    withheld_size = models.PositiveIntegerField(null=True, help_text="It grows to it once the budget allows.")
    status_message = models.TextField(
        blank=True, db_default="", default="", help_text="Why it does not grow."
    )

    objects = FleetQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["project", "name"], condition=~Q(status="terminated"), name="one_fleet_per_name"
            )
        ]
        indexes = [models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="fleets_due")]

    @cached_property
    def terms(self) -> Terms:
        """Of a cloud fleet."""
        return Terms.of(FleetSpec.model_validate(self.spec))


class LinkQuerySet(models.QuerySet["Link"]):
    def alive(self) -> "LinkQuerySet":
        return self.filter(seen_at__gt=Now() - LEASE_TTL)  # The database's clock: the one that all share.


class Link(models.Model):
    """A running link. Its leases last as long as it keeps `seen_at` fresh."""

    id = models.UUIDField(primary_key=True, default=uuid4, editable=False)
    seen_at = models.DateTimeField()

    objects = LinkQuerySet.as_manager()

    def __str__(self) -> str:
        return f"link {self.id}"


class InstanceQuerySet(models.QuerySet["Instance"]):
    def existing(self) -> "InstanceQuerySet":
        return self.exclude(status=InstanceStatus.TERMINATED)

    def listed(self) -> "InstanceQuerySet":
        return self.exclude(fleet__kind=FleetKind.GATEWAY)

    def in_service(self) -> "InstanceQuerySet":
        return self.filter(_IN_SERVICE)

    def addressable(self) -> "InstanceQuerySet":
        """A cloud instance has a route only between its machine's start and the start of its end."""
        return self.existing().exclude(requisition__isnull=False, encrypted_route="")

    def hide_failed(self) -> None:
        self.filter(status=InstanceStatus.TERMINATED, is_shown=True).update(is_shown=False)

    def unlinked(self) -> "InstanceQuerySet":
        return self.filter(Q(link_id=None) | ~Q(link_id__in=Link.objects.alive().values("id")))

    def locked(self) -> "InstanceQuerySet":
        """Many jobs come and go on one instance, so its writers queue up rather than conflict."""
        return self.order_by("id").select_for_update(no_key=True, of=["self"])


class Instance(Stateful):
    KIND = TargetKind.INSTANCE
    STEPS = INSTANCE_STEPS

    project = models.ForeignKey(Project, models.PROTECT, related_name="instances")
    fleet = models.ForeignKey(Fleet, models.PROTECT, related_name="instances")
    number = models.PositiveIntegerField()
    status = models.CharField(
        max_length=16, choices=choices_of(InstanceStatus), default=InstanceStatus.PENDING.value
    )
    status_message = models.TextField(blank=True, help_text="Why it is not ready, or why it was terminated.")
    termination_reason = models.CharField(max_length=64, blank=True)
    is_shown = models.BooleanField(
        default=True, help_text="In its fleet. One whose set-up failed is, until the fleet is applied again."
    )
    created_at = models.DateTimeField(default=timezone.now)
    finished_at = models.DateTimeField(null=True)
    due_at = models.DateTimeField(null=True)

    hostname = models.CharField(max_length=255)
    local_machine_id = models.UUIDField(null=True, help_text="The server's machine that this instance is.")
    address = models.CharField(max_length=600, blank=True, help_text="With port and jump host, if it is SSH.")
    encrypted_route = models.TextField(blank=True)
    encrypted_last_route = models.TextField(blank=True, help_text="The latest that worked.")
    network = models.CharField(max_length=64, blank=True, help_text="Where its internal address must be.")
    requested_blocks = models.PositiveIntegerField(
        null=True, help_text="Empty means auto. With 0, it leaves once idle."
    )

    # Of a cloud instance. Until it is launched, its offer is the one that it is expected to get.
    requisition = models.JSONField(null=True, help_text="What its machine has to be.")
    machine_due_at = models.DateTimeField(null=True, help_text="When to call its provider next.")
    throttled_calls = models.PositiveSmallIntegerField(
        default=0, help_text="For the offer that it is trying."
    )
    held_for = models.UUIDField(null=True, help_text="Who waits for it, and gets it first.")
    held_blocks = models.PositiveIntegerField(null=True, help_text="That its holder will take. Empty: all.")
    hold_id = models.UUIDField(null=True, help_text="Shared by the instances that one replica has added.")
    hold_rank = models.PositiveIntegerField(default=0, help_text="The number of the job that it is for.")
    encrypted_rental = models.TextField(
        blank=True, help_text="What it starts if it is a container. Erased once it is up."
    )
    idle_since = models.DateTimeField(null=True)

    # What the host has told of itself.
    host_keys = models.JSONField(default=dict, help_text="Pinned at first contact.")
    identity = models.CharField(max_length=200, blank=True, help_text="Its boot id and host key.")
    internal_address = models.CharField(max_length=64, blank=True)
    user = models.CharField(max_length=255, blank=True, help_text="The account that the agent runs in.")
    offer_data = models.JSONField("offer", null=True)
    gpu_driver = models.TextField("GPU driver", blank=True)
    runs_containers = models.BooleanField(default=False)
    health = models.CharField(max_length=16, choices=choices_of(Health), default=Health.HEALTHY.value)
    problems = models.JSONField(default=list)
    had_gpus = models.PositiveIntegerField(default=0, help_text="The most that it has shown.")
    had_engine = models.BooleanField(default=False)
    told_at = models.DateTimeField(null=True)

    total_blocks = models.PositiveIntegerField(null=True)
    awaits_split = models.BooleanField(default=False, help_text="Its GPUs changed under running jobs.")

    silent_for = models.DurationField(null=True, help_text="Empty while the host answers.")
    unreachable = models.BooleanField(default=False)

    cordoned_at = models.DateTimeField(null=True, help_text="Since then it gets no new jobs.")
    cordon_reason = models.TextField(blank=True, db_default="", default="")
    has_drain = models.BooleanField(db_default=False, default=False, help_text="Until it is uncordoned.")
    excused_at = models.DateTimeField(null=True, help_text="Earlier failures to start do not cordon it.")

    # The lease. Links write it by compare-and-set on the epoch, apart from the version.
    link_id = models.UUIDField(null=True)
    link_epoch = models.PositiveBigIntegerField(default=0)

    objects = InstanceQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["fleet", "number"], condition=~Q(status="terminated"), name="one_instance_per_number"
            ),
            models.UniqueConstraint(
                fields=["local_machine_id"], condition=_IN_SERVICE, name="one_instance_per_local_machine"
            ),
            models.UniqueConstraint(
                fields=["address"], condition=_IN_SERVICE & ~Q(address=""), name="one_instance_per_address"
            ),
            models.UniqueConstraint(
                fields=["identity"], condition=_IN_SERVICE & ~Q(identity=""), name="one_instance_per_machine"
            ),
        ]
        indexes = [
            models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="instances_due"),
            models.Index(
                fields=["machine_due_at"], condition=Q(machine_due_at__isnull=False), name="machines_due"
            ),
            models.Index(fields=["held_for"], condition=Q(held_for__isnull=False), name="instances_held"),
        ]

    @property
    def event_parent_id(self) -> UUID:
        return self.fleet_id

    @property
    def offer(self) -> Offer | None:
        """What the machine is. None until it has been reached."""
        return self.offer_data and self.read_offer(self.offer_data)

    @property
    def hourly_price(self) -> float:
        """A host may be given one before it has been reached."""
        if self.offer_data:
            return float(self.offer_data["price"])
        return self.price_changes.order_by("id").values_list("price", flat=True).last() or 0.0

    @property
    def is_cloud(self) -> bool:
        return self.requisition is not None

    @cached_property
    def requested(self) -> Requisition:
        return Requisition.model_validate(self.requisition)

    @property
    def route(self) -> Route:
        return _read_route(self.encrypted_route)

    @property
    def fallback_route(self) -> Route | None:
        """A key that was applied before the host accepts it must not cost the host its jobs."""
        last = _read_route(self.encrypted_last_route) if self.encrypted_last_route else None
        return last if last and last != self.route else None

    @property
    def trouble(self) -> str | None:
        """Why it gets no jobs for now. Completes "the instance ..."."""
        if self.unreachable:
            return "is unreachable"
        if self.requested_blocks == 0:
            return "is leaving its fleet"
        if self.health == Health.FAILURE:
            return f"is unhealthy: {'; '.join(self.problems[:3])}"
        if self.cordon_state:
            return f"is {self.cordon_state}: {self.cordon_reason}"
        return "must become idle first, as its GPUs have changed" if self.awaits_split else None

    @property
    def cordon_state(self) -> CordonState | None:
        if self.cordoned_at is None or self.termination_reason:
            return None
        if not self.has_drain:
            return CordonState.CORDONED
        return CordonState.DRAINING if self.status == InstanceStatus.BUSY else CordonState.DRAINED

    @property
    def cordon_notice(self) -> str:
        state = self.cordon_state
        return as_sentences(f"{state.capitalize()}: {self.cordon_reason}") if state else ""

    @staticmethod
    def read_offer(data: Any) -> Offer:
        return _OFFER.validate_python(data)

    @staticmethod
    def dump_offer(offer: Offer) -> Any:
        return _OFFER.dump_python(offer, mode="json")


class PriceChange(models.Model):
    """A host of one's own is free until its first. The latest is also in its offer."""

    instance = models.ForeignKey(Instance, models.CASCADE, related_name="price_changes")
    since = models.DateTimeField()
    price = models.FloatField(help_text="In dollars an hour.")

    def __str__(self) -> str:
        return f"price of instance {self.instance_id} since {self.since}"
