"""Where a waiting job is filed, so that a pass finds the front of a long queue without reading the rest.

This only narrows what is read. The order itself comes from the runs.
"""

from datetime import UTC, datetime, timedelta
from hashlib import blake2b

from runs.models import Job, Run
from runs.specs.base import MAX_PRIORITY

UNFILED = 0  # In place of a turn: every pass reads the job, as it may fit where its lane does not.

_EPOCH = datetime.fromtimestamp(0, UTC)
_PRIORITY_STEP = 2**56  # More microseconds than 2,000 years have.


def lane_of(job: Job, run: Run) -> str:
    traits = (run.user_id, job.shape, job.time_limit, job.is_preemptible)
    return blake2b(repr(traits).encode(), digest_size=16).hexdigest()


def turn_of(run: Run) -> int:
    """The lowest is the first of its lane."""
    if run.is_service:  # Its replicas are bound to the fleet that the first one gets.
        return UNFILED
    microseconds = (run.triggered_at - _EPOCH) // timedelta(microseconds=1)
    return (MAX_PRIORITY - run.priority) * _PRIORITY_STEP + microseconds
