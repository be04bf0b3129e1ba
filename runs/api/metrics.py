from collections.abc import Sequence
from datetime import datetime
from typing import Annotated
from uuid import UUID

from pydantic import Field
from typing_extensions import TypedDict

from dstackd.core.api.paging import Moment
from dstackd.core.api.routes import READERS, ProjectCall, Routes
from dstackd.core.api.wire import Body, Json
from dstackd.core.errors import NotFound
from dstackd.core.specs.scalars import Count
from fleets.models import UsageSample
from fleets.usage import read_samples
from runs.actions import get_run
from runs.placements import resources_of

MAX_SAMPLES = 10_000

routes = Routes()


class MetricsQuery(Body):
    run_name: str
    run_id: UUID | None = None
    replica_num: Count = 0
    job_num: Count = 0
    after: Moment | None = None
    before: Moment | None = None
    limit: Annotated[int, Field(ge=0, le=MAX_SAMPLES)] = 1


class MetricReply(TypedDict):
    name: str
    """Such as `cpu_usage_percent`, `memory_usage_bytes` or `gpu_util_percent_gpu0`."""
    timestamps: list[datetime]
    values: list[int]


class MetricsReply(TypedDict):
    metrics: list[MetricReply]


@routes.project("metrics/job/<str:run_name>", READERS, method="get")
def get_job_metrics(call: ProjectCall, body: MetricsQuery) -> MetricsReply:
    """Get samples of a job's use of CPU, memory and GPUs, the latest first."""
    run = get_run(call.project, name=body.run_name, run_id=body.run_id)
    job = run.jobs.current().filter(replica_num=body.replica_num, job_num=body.job_num).first()
    if job is None:
        raise NotFound(f"Run '{run}' has no job {body.job_num} in replica {body.replica_num}.")
    samples = list(read_samples(job.id, since=body.after, before=body.before)[: body.limit])
    if not samples or job.placement is None:
        return {"metrics": []}
    share = resources_of(job.placement)
    times = [sample.taken_at for sample in samples]
    series = _series(samples, share)
    return {
        "metrics": [{"name": name, "timestamps": times, "values": values} for name, values in series.items()]
    }


def _series(samples: Sequence[UsageSample], share: Json) -> dict[str, list[int]]:
    totals = {
        "cpus_detected_num": share["cpus"],
        "memory_total_bytes": share["memory_mib"] * 2**20,
        "gpus_detected_num": len(share["gpus"]),
    }
    if share["gpus"]:
        totals["gpu_memory_total_bytes"] = share["gpus"][0]["memory_mib"] * 2**20
    series = {
        "cpu_usage_percent": [sample.cpu_percent for sample in samples],
        "memory_usage_bytes": [sample.memory_bytes for sample in samples],
        "memory_working_set_bytes": [sample.working_set_bytes for sample in samples],
        **{name: [total] * len(samples) for name, total in totals.items()},
    }
    for gpu in range(len(share["gpus"])):
        series[f"gpu_util_percent_gpu{gpu}"] = [_reading(sample.gpu_busy_percent, gpu) for sample in samples]
        series[f"gpu_memory_usage_bytes_gpu{gpu}"] = [
            _reading(sample.gpu_memory_bytes, gpu) for sample in samples
        ]
    return series


def _reading(values: Sequence[int | None], gpu: int) -> int:
    """The client draws numbers only, so what the host's tool did not say shows as 0."""
    return (values[gpu] if gpu < len(values) else None) or 0
