"""Compute groups: the machines of a whole hold, from one call.

The hold's first instance launches the group, as it would a machine. Once every member runs, the others each
get a copy of its launch. From then on all are alike, and whichever is the last to leave ends the group.
"""

from collections.abc import Sequence
from copy import copy
from uuid import uuid4

from django.db import transaction

from backends.calls import calling
from backends.capabilities import ComputeGroups
from backends.protocol import Machine
from dstackd.core.changes import Changes, Conflict
from fleets.cloud.clusters import HAS_OPEN_LAUNCH
from fleets.cloud.failures import note_failure
from fleets.cloud.passes import AT_ONCE, CHECK_INTERVAL, Pass, Pause
from fleets.cloud.steps import note_address
from fleets.decisions.tries import FailureKind, describe
from fleets.models import Instance, Launch
from fleets.models.machines import InstanceQuerySet
from fleets.statuses import InstanceStatus


def can_fill_group(instance: Instance, size: int) -> bool:
    return instance.hold_id is not None and _waiting_in_hold(instance).count() == size - 1


def find_members(launch: Launch) -> Sequence[Machine]:
    with calling(launch.account) as backend:
        assert isinstance(backend, ComputeGroups)
        return backend.find_members(launch.ticket)


@transaction.atomic
def share_group(turn: Pass, members: Sequence[Machine]) -> Pause:
    """Give each instance of the hold the member of its rank, all of them or none."""
    list(_hold_of(turn.instance).locked().values_list("id"))  # Before its own row, to keep the order.
    with turn.writing_if_unchanged() as changes:
        first, launch = turn.instance, turn.launch
        if not turn.is_pending or launch.failure:
            raise Conflict(f"launch {launch.id}")
        others = list(_waiting_in_hold(first))
        if len(others) != len(members) - 1:
            why = "An instance of its compute group was terminated meanwhile."
            note_failure(changes, first, launch, FailureKind.OTHER, why, now=turn.now)
            return AT_ONCE
        note_address(changes, first, launch, members[first.hold_rank])
        for instance in others:
            note_address(changes, instance, _join(changes, instance, launch), members[instance.hold_rank])
    return CHECK_INTERVAL


def is_used_by_others(launch: Launch) -> bool:
    alike = Launch.objects.open().filter(account=launch.account_id, machine_id=launch.machine_id)
    users = Instance.objects.in_service().filter(fleet=launch.instance.fleet_id, launches__in=alike)
    return bool(launch.machine_id) and users.exclude(id=launch.instance_id).exists()


def _hold_of(instance: Instance) -> InstanceQuerySet:
    return Instance.objects.filter(fleet=instance.fleet_id, hold_id=instance.hold_id)


def _waiting_in_hold(first: Instance) -> InstanceQuerySet:
    return _hold_of(first).filter(~HAS_OPEN_LAUNCH, status=InstanceStatus.PENDING).exclude(id=first.id)


def _join(changes: Changes, instance: Instance, launch: Launch) -> Launch:
    own = copy(launch)
    own.id, own.instance = uuid4(), instance
    changes.update(instance, offer_data=launch.offer_data)
    changes.record(
        f"Instance joins the compute group of {launch.instance}: {describe(launch.offer)}", instance
    )
    return changes.create(own)
