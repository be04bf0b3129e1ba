"""What should exist on the hosts, according to the database."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from uuid import UUID

from django.db.models import Case, When

from dstackd.core.encryption import decrypt
from fleets.agent import protocol
from fleets.models import Allocation
from fleets.statuses import Desired


@dataclass(frozen=True)
class Intent:
    desired: protocol.Desired
    output_size: int
    encrypted_workload: str | None  # None once it has started, or is not to start.


def load_intent(instance_ids: Collection[UUID]) -> dict[UUID, dict[UUID, Intent]]:
    """By instance and allocation. Leaving out one whose ending is stored tells the agent to forget it."""
    if not instance_ids:  # Most turns ask for none, and even a query that is never sent takes time to build.
        return {}
    intent: dict[UUID, dict[UUID, Intent]] = {instance_id: {} for instance_id in instance_ids}
    allocations = Allocation.objects.filter(instance__in=instance_ids, released_at=None, ending="")
    unstarted_workload = Case(
        When(started_at=None, desired__in=[Desired.HOLD, Desired.RUN], then="encrypted_workload")
    )
    columns = allocations.values_list("instance_id", "id", "desired", "output_size", unstarted_workload)
    for instance_id, allocation_id, *values in columns:
        intent[instance_id][allocation_id] = Intent(*values)
    return intent


def as_assignments(intents: Mapping[UUID, Intent]) -> dict[str, protocol.Assignment]:
    return {
        str(allocation_id): {
            "desired": intent.desired,
            "workload": json.loads(decrypt(intent.encrypted_workload)) if intent.encrypted_workload else None,
            "output_offset": intent.output_size,
        }
        for allocation_id, intent in intents.items()
    }


def blob_hashes(assignments: Iterable[protocol.Assignment]) -> Iterator[str]:
    for assignment in assignments:
        if (workload := assignment["workload"]) and (code := workload.get("code")):
            yield from (archive["upload"]["hash"] for archive in code["archives"])
            if code["repo"] and code["repo"]["upload"]:
                yield code["repo"]["upload"]["hash"]
