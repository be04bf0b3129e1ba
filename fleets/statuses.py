from enum import StrEnum


class FleetStatus(StrEnum):
    ACTIVE = "active"
    TERMINATING = "terminating"
    TERMINATED = "terminated"


class InstanceStatus(StrEnum):
    PENDING = "pending"
    PROVISIONING = "provisioning"
    IDLE = "idle"
    BUSY = "busy"
    TERMINATING = "terminating"
    TERMINATED = "terminated"


class VolumeStatus(StrEnum):
    """The client knows no others, so one that is being deleted keeps the status that it had."""

    SUBMITTED = "submitted"
    PROVISIONING = "provisioning"
    ACTIVE = "active"
    FAILED = "failed"


class GatewayStatus(StrEnum):
    """As with a volume, one that is being deleted keeps the status that it had."""

    SUBMITTED = "submitted"
    PROVISIONING = "provisioning"
    RUNNING = "running"
    FAILED = "failed"


class AttachmentStatus(StrEnum):
    ATTACHING = "attaching"
    ATTACHED = "attached"
    DETACHING = "detaching"


class Health(StrEnum):
    HEALTHY = "healthy"
    WARNING = "warning"
    FAILURE = "failure"  # Gets no jobs.


class Desired(StrEnum):
    """What an allocation's workload should be doing. It only ever moves down this list."""

    HOLD = "hold"  # Get ready, but do not start.
    RUN = "run"
    STOP = "stop"
    KILL = "kill"


class Drain(StrEnum):
    """What has to leave a host that is drained."""

    MOVABLE = "movable"  # What loses no work by it.
    ALL = "all"


class CordonState(StrEnum):
    CORDONED = "cordoned"
    DRAINING = "draining"
    DRAINED = "drained"


class Ending(StrEnum):
    """How a workload ended. The agent reports all but the last."""

    EXITED = "exited"
    STOPPED = "stopped"
    TIMED_OUT = "timed_out"
    OVER_LOG_QUOTA = "over_log_quota"
    FAILED_TO_START = "failed_to_start"
    NO_CONTAINER = "no_container"
    PORTS_TAKEN = "ports_taken"
    VOLUME_ERROR = "volume_error"
    LOST = "lost"
    UNREACHABLE = "unreachable"


READY_STATUSES = (InstanceStatus.IDLE, InstanceStatus.BUSY)

FLEET_STEPS: dict[str, set[str]] = {
    FleetStatus.ACTIVE: {FleetStatus.TERMINATING},
    FleetStatus.TERMINATING: {FleetStatus.TERMINATED},
}
INSTANCE_STEPS: dict[str, set[str]] = {
    InstanceStatus.PENDING: {InstanceStatus.PROVISIONING, InstanceStatus.TERMINATING},
    InstanceStatus.PROVISIONING: {InstanceStatus.IDLE, InstanceStatus.TERMINATING},
    InstanceStatus.IDLE: {InstanceStatus.BUSY, InstanceStatus.TERMINATING},
    InstanceStatus.BUSY: {InstanceStatus.IDLE, InstanceStatus.TERMINATING},
    InstanceStatus.TERMINATING: {InstanceStatus.TERMINATED},
}
VOLUME_STEPS: dict[str, set[str]] = {
    VolumeStatus.SUBMITTED: {VolumeStatus.PROVISIONING, VolumeStatus.ACTIVE, VolumeStatus.FAILED},
    VolumeStatus.PROVISIONING: {VolumeStatus.ACTIVE, VolumeStatus.FAILED},
}
GATEWAY_STEPS: dict[str, set[str]] = {
    GatewayStatus.SUBMITTED: {GatewayStatus.PROVISIONING},
    GatewayStatus.PROVISIONING: {GatewayStatus.RUNNING, GatewayStatus.FAILED},
}
