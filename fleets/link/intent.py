"""What should exist on the hosts, according to the database."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from django.db.models import Case, QuerySet, When

from dstackd.core.encryption import decrypt
from dstackd.core.prepared import prepared
from fleets.agent import protocol
from fleets.decisions.volumes import DEVICE_TIME_LIMIT
from fleets.models import Allocation
from fleets.statuses import Desired

_VOLUME_COLUMNS = [
    f"volume_claims__attachment__{name}"
    for name in ("volume_id", "devices", "volume__is_external", "volume__was_used")
]


@dataclass(frozen=True)
class Intent:
    desired: protocol.Desired
    output_size: int
    encrypted_workload: str | None  # None once it has started, or is not to start.
    devices: dict[str, protocol.Device] = field(default_factory=dict)

    @property
    def awaits_volumes(self) -> bool:
        return self.encrypted_workload is not None and not all(
            each["paths"] for each in self.devices.values()
        )


def load_intent(instance_ids: Collection[UUID]) -> dict[UUID, dict[UUID, Intent]]:
    """By instance and allocation. Leaving out one whose ending is stored tells the agent to forget it.

    One that is to start is also left out until all of its volumes are attached.
    """
    if not instance_ids:
        return {}
    intent: dict[UUID, dict[UUID, Intent]] = {instance_id: {} for instance_id in instance_ids}
    for row in _unended_on(instance_ids):  # An allocation has a row for each of its volumes.
        instance_id, allocation_id, desired, output_size, workload, volume_id, paths, *history = row
        entry = intent[instance_id].setdefault(allocation_id, Intent(desired, output_size, workload))
        if volume_id is not None:
            entry.devices[str(volume_id)] = {
                "paths": paths,
                "wait_seconds": DEVICE_TIME_LIMIT.total_seconds(),
                "is_new": not any(history),
            }
    return {
        instance_id: {key: entry for key, entry in entries.items() if not entry.awaits_volumes}
        for instance_id, entries in intent.items()
    }


@prepared
def _unended_on(instance_ids: Collection[UUID]) -> QuerySet[Allocation, Any]:
    allocations = Allocation.objects.filter(instance__in=instance_ids, released_at=None, ending="")
    unstarted_workload = Case(
        When(started_at=None, desired__in=[Desired.HOLD, Desired.RUN], then="encrypted_workload")
    )
    return allocations.values_list(
        "instance_id", "id", "desired", "output_size", unstarted_workload, *_VOLUME_COLUMNS
    )


def as_assignments(intents: Mapping[UUID, Intent]) -> dict[str, protocol.Assignment]:
    return {
        str(allocation_id): {
            "desired": intent.desired,
            "workload": _workload(intent),
            "output_offset": intent.output_size,
        }
        for allocation_id, intent in intents.items()
    }


def _workload(intent: Intent) -> protocol.Workload | None:
    if not intent.encrypted_workload:
        return None
    workload: protocol.Workload = json.loads(decrypt(intent.encrypted_workload))
    if intent.devices:
        workload["devices"] = intent.devices
    return workload


def blob_hashes(assignments: Iterable[protocol.Assignment]) -> Iterator[str]:
    for assignment in assignments:
        if (workload := assignment["workload"]) and (code := workload.get("code")):
            yield from (archive["upload"]["hash"] for archive in code["archives"])
            if code["repo"] and code["repo"]["upload"]:
                yield code["repo"]["upload"]["hash"]
