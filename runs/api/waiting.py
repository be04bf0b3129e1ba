"""`runs/wait`. Django answers at once, and notes what is awaited. The waiting is done on the event loop."""

from dataclasses import dataclass
from typing import Annotated
from uuid import UUID

from pydantic import Field

from dstackd.core.api.routes import READERS, ProjectCall, Routes
from dstackd.core.specs.scalars import Count
from runs.actions import get_run
from runs.api.presentation import present_run
from runs.api.replies import RunReply
from runs.api.runs import GetRunBody
from runs.models import Run
from runs.statuses import RunStatus

WAIT_KEY = "dstackd.wait"  # Where the request's environment gets the `Wait`.
MAX_WAIT_SECONDS = 300

routes = Routes()


class WaitBody(GetRunBody):
    """Give `run_name` or `id`. It ends once the run has finished, or at the first of the other three."""

    version: Annotated[Count | None, Field(description="Until the run's `version` is another.")] = None
    statuses: Annotated[
        list[RunStatus], Field(max_length=len(RunStatus), description="Until it has one of these.")
    ] = []
    timeout: Annotated[float, Field(ge=0, le=MAX_WAIT_SECONDS, description="In seconds.")] = 30

    def is_met_by(self, run: Run) -> bool:
        has_changed = self.version not in (None, run.version)
        return has_changed or run.status in self.statuses or run.finished_at is not None


@dataclass(frozen=True)
class Wait:
    run_id: UUID
    body: WaitBody

    @property
    def last_look(self) -> bytes:
        """The body that gets the answer. By id, since the run's name may have passed to a new run."""
        return WaitBody(id=self.run_id, timeout=0).model_dump_json().encode()


@routes.project("runs/wait", READERS)
def wait_for_run(call: ProjectCall, body: WaitBody) -> RunReply:
    """Wait for a run to change, and get it. When time is up or the server stops, the run comes as it is."""
    run = get_run(call.project, name=body.run_name, run_id=body.id)
    if body.timeout and not body.is_met_by(run):
        call.request.META[WAIT_KEY] = Wait(run.id, body)
    return present_run(run, call)
