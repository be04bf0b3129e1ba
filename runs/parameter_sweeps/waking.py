from datetime import datetime
from uuid import UUID

from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from runs.models import ParameterSweep


def wake_parameter_sweep(changes: Changes, sweep_id: UUID, *, now: datetime) -> None:
    """Its pass holds the row's lock. So that either sees this transaction, or is followed by another."""
    ParameterSweep.objects.filter(id=sweep_id).update(due_at=now)
    changes.nudge(Task.PROCESS_PARAMETER_SWEEP, sweep_id)
