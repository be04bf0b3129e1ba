"""What placement knows of a volume, and how long anybody waits for one."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID

ATTACH_TIME_LIMIT = timedelta(minutes=5)
DEVICE_TIME_LIMIT = timedelta(minutes=1)  # For an attached disk to show up on its machine.
GRACE_AFTER_FORCE = timedelta(minutes=2)
PATIENCE_WITHOUT_FORCE = timedelta(minutes=15)
SHORTEST_PAUSE = timedelta(seconds=0.25)
LONGEST_PAUSE = timedelta(minutes=1)


@dataclass(frozen=True)
class VolumeFacts:
    id: UUID
    name: str
    backend: str
    region: str  # As its backend's offers spell it.
    zone: str  # It may be empty while there is trouble.
    trouble: str | None = None  # Completes "the volume ...".
    is_failed: bool = False
    instance_id: UUID | None = None  # Which has it, is about to, or is giving it up. None if it is shared.
    is_detaching: bool = False
    disk_kind: str = ""
    disk_id: str = ""
    is_for_containers: bool = False  # It is mounted when the instance is made.
    is_shared: bool = False
    is_read_only: bool = False


def decide_end_of_wait(detaching_since: datetime, force_at: datetime | None) -> datetime:
    """When a job ends although its volume is not detached: a provider may have no force, or be down."""
    if force_at is None:
        return detaching_since + PATIENCE_WITHOUT_FORCE
    return max(force_at, detaching_since) + GRACE_AFTER_FORCE


def decide_pause(waited: timedelta) -> timedelta:
    """Between two looks at the provider. What has taken long is not about to end."""
    return min(max(waited / 4, SHORTEST_PAUSE), LONGEST_PAUSE)
