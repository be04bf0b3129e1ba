"""dstack's two metrics of runs' steps. Their labels would cost a pass a query, so the pulse looks them up."""

import threading
from typing import NamedTuple
from uuid import UUID

from django.db import transaction
from django.utils import timezone

from dstackd.core.tallies import Counter, Histogram
from runs.models import Run
from runs.statuses import RunStatus

SUBMIT_TO_PROVISION = Histogram(
    "dstack_submit_to_provision_duration_seconds",
    "How long runs took from their submission or trigger until they were provisioning.",
    ("project_name", "run_type"),
    (15, 30, 45, 60, 90, 120, 180, 240, 300, 360, 420, 480, 540, 600, 900, 1200, 1800),
)
PENDING_RUNS = Counter(
    "dstack_pending_runs_total", "Times that a run has become pending.", ("project_name", "run_type")
)
_BATCH_SIZE = 500


class _Step(NamedTuple):
    run_id: UUID
    waited_seconds: float | None  # None: it became pending.


_unlabelled: list[_Step] = []
_labelling = threading.Lock()


def note_step(row: Run, status: str, **_: object) -> None:
    if status == RunStatus.PENDING:
        step = _Step(row.id, None)
    elif row.status == RunStatus.SUBMITTED and status in (RunStatus.PROVISIONING, RunStatus.RUNNING):
        step = _Step(row.id, max((timezone.now() - row.triggered_at).total_seconds(), 0))
    else:
        return
    transaction.on_commit(lambda: _unlabelled.append(step))


def tally_steps() -> None:
    with _labelling:
        while batch := _unlabelled[:_BATCH_SIZE]:
            runs = Run.objects.filter(id__in={step.run_id for step in batch})
            rows = runs.values_list("id", "project__name", "spec__configuration__type")
            labels = {run_id: rest for run_id, *rest in rows}
            del _unlabelled[: len(batch)]
            for run_id, seconds in (step for step in batch if step.run_id in labels):
                if seconds is None:
                    PENDING_RUNS.add(*labels[run_id])
                else:
                    SUBMIT_TO_PROVISION.observe(seconds, *labels[run_id])
