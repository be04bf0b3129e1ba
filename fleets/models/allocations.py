from django.db import models
from django.db.models import Q

from dstackd.core.models.base import choices_of
from fleets.models.machines import Instance
from fleets.statuses import Desired, Drain, Ending


class Allocation(models.Model):
    """A claim on some blocks of an instance, and the workload to run there.

    It has no status. Its owner writes the desired columns and the link the observed ones, so they never
    conflict. Once it has an `ending`, no observed column changes again.
    """

    id = models.UUIDField(primary_key=True, editable=False)
    instance = models.ForeignKey(Instance, models.PROTECT, related_name="allocations")
    owner_id = models.UUIDField(help_text="What to nudge when the host reports.")
    blocks = models.JSONField()
    port = models.PositiveIntegerField(null=True, help_text="Where the workload serves, as it sees it.")
    is_on_host_network = models.BooleanField(default=False, help_text="Then that port is the host's too.")

    # The link erases it sooner, once it has started.
    encrypted_workload = models.TextField(help_text="It holds secrets, so it is erased on release.")
    desired = models.CharField(max_length=8, choices=choices_of(Desired), default=Desired.RUN.value)
    released_at = models.DateTimeField(null=True)
    # Set by its instance's drain. It is here so that the owner's every pass need not read the instance.
    drain = models.CharField(max_length=8, choices=choices_of(Drain), blank=True, db_default="", default="")

    pulling_at = models.DateTimeField(null=True)
    started_at = models.DateTimeField(null=True)
    ports = models.JSONField(default=dict, help_text="The host's port for each one that is published.")
    door = models.CharField(max_length=108, blank=True, help_text="The socket on the host that takes visits.")
    output_size = models.PositiveBigIntegerField(default=0)
    ending = models.CharField(max_length=32, choices=choices_of(Ending), blank=True)
    exit_status = models.IntegerField(null=True)
    message = models.TextField(blank=True)

    output_pruned_at = models.DateTimeField(null=True, help_text="Since then, a note stands for its output.")

    class Meta:
        indexes = [models.Index(fields=["instance"], condition=Q(released_at=None), name="allocations_held")]
        constraints = [
            models.UniqueConstraint(
                fields=["instance", "port"],
                condition=Q(released_at=None, is_on_host_network=True, port__isnull=False),
                name="one_owner_per_port",
            )
        ]

    def __str__(self) -> str:
        return f"allocation {self.id}"


class BlockClaim(models.Model):
    """Exists so that the database itself refuses a second owner of a block."""

    instance = models.ForeignKey(Instance, models.PROTECT, related_name="claims", db_index=False)
    block = models.PositiveIntegerField()
    allocation = models.ForeignKey(Allocation, models.CASCADE, related_name="claims")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["instance", "block"], name="one_owner_per_block")]

    def __str__(self) -> str:
        return f"block {self.block} of instance {self.instance_id}"


class OutputChunk(models.Model):
    """A piece of what a workload printed, committed together with the allocation's `output_size`."""

    allocation = models.ForeignKey(Allocation, models.CASCADE, related_name="chunks", db_index=False)
    offset = models.PositiveBigIntegerField()
    size = models.PositiveIntegerField()
    compressed = models.BinaryField()
    received_at = models.DateTimeField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["allocation", "offset"], name="one_chunk_per_offset")]

    def __str__(self) -> str:
        return f"output of {self.allocation_id} from byte {self.offset}"


class UsageSample(models.Model):
    allocation = models.ForeignKey(Allocation, models.CASCADE, related_name="samples", db_index=False)
    taken_at = models.DateTimeField(db_index=True)
    cpu_percent = models.PositiveIntegerField(help_text="Of one CPU.")
    memory_bytes = models.PositiveBigIntegerField()
    working_set_bytes = models.PositiveBigIntegerField()
    # One entry for each of the workload's GPUs, null where the host's tool did not say.
    gpu_busy_percent = models.JSONField()
    gpu_memory_bytes = models.JSONField()

    class Meta:
        indexes = [models.Index(fields=["allocation", "taken_at"], name="samples_by_allocation")]

    def __str__(self) -> str:
        return f"usage of {self.allocation_id} at {self.taken_at}"
