from datetime import datetime
from typing import Annotated
from uuid import UUID

from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.api.routes import READERS, ProjectCall, Routes
from dstackd.core.api.wire import Body
from dstackd.core.specs.base import VALUE_RULES
from dstackd.core.specs.env import Env
from runs.models import ParameterSweep
from runs.parameter_sweeps import actions
from runs.parameter_sweeps.progress import count_runs, get_parameter_sweep
from runs.specs.run import RunSpec
from runs.statuses import RunStatus

MAX_LISTED_FAILURES = 100

routes = Routes()


class ParameterSweepBody(Body):
    name: str


class SubmitParameterSweepBody(ParameterSweepBody):
    model_config = VALUE_RULES

    run_spec: RunSpec
    envs: Annotated[
        list[Env],
        Field(min_length=1, max_length=actions.MAX_RUNS, description="One for each run, over the spec's."),
    ]
    max_running: Annotated[int, Field(ge=1, le=actions.MAX_RUNS)] | None = None


class StopParameterSweepBody(ParameterSweepBody):
    abort: bool = False


class ParameterSweepReply(TypedDict):
    id: UUID
    name: str
    user: str
    status: str
    size: int
    max_running: int
    counts: dict[str, int]
    failed_runs: list[str]
    submitted_at: datetime
    finished_at: datetime | None


@routes.project("parameter_sweeps/submit")
def submit_parameter_sweep(call: ProjectCall, body: SubmitParameterSweepBody) -> ParameterSweepReply:
    """Submit a task once for each environment, as `<name>-0` and so on. All or none, and safe to repeat."""
    return _present(
        actions.submit_parameter_sweep(
            call.project, body.name, body.run_spec, body.envs, max_running=body.max_running, actor=call.user
        )
    )


@routes.project("parameter_sweeps/get", READERS)
def get_progress(call: ProjectCall, body: ParameterSweepBody) -> ParameterSweepReply:
    """Get a parameter sweep, with the number of its runs in each status."""
    return _present(get_parameter_sweep(call.project, body.name))


@routes.project("parameter_sweeps/stop")
def stop_parameter_sweep(call: ProjectCall, body: StopParameterSweepBody) -> None:
    """Ask all of its runs to end, without waiting for them. With `abort` they get no time to clean up."""
    actions.stop_parameter_sweep(call.project, body.name, abort=body.abort, actor=call.user)


def _present(sweep: ParameterSweep) -> ParameterSweepReply:
    failed = sweep.runs.filter(status=RunStatus.FAILED).order_by("member_num")
    return {
        "id": sweep.id,
        "name": sweep.name,
        "user": sweep.user.name,
        "status": sweep.status,
        "size": sweep.size,
        "max_running": sweep.max_running,
        "counts": count_runs(sweep),
        "failed_runs": list(failed.values_list("name", flat=True)[:MAX_LISTED_FAILURES]),
        "submitted_at": sweep.submitted_at,
        "finished_at": sweep.finished_at,
    }
