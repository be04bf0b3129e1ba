"""Rows as the loops would have left them, at any time in the past. Each function returns them unsaved."""

from functools import cache

from backends.offers import Offer
from backends.types import BackendType
from fleets.capacity import as_coming_host
from fleets.models import Allocation, Instance, Launch, UsageSample
from runs.decisions.seats import Seat
from runs.job_specs import build_demand, build_job_specs
from runs.models import Job, Run
from runs.placements import describe_placement
from runs.specs.run import RunSpec
from runs.statuses import JobReason, RunReason
from tests.support.api import task


def past_instance(fleet, number, hardware, start, end=None, *, price=0.0, blocks=None):
    is_cloud = fleet.kind in ("cloud", "gateway")
    place = (BackendType.AWS, "us-east-1", "rented") if is_cloud else (BackendType.REMOTE, "remote", "ssh")
    return Instance(
        project=fleet.project,
        fleet=fleet,
        number=number,
        name=f"{fleet}-{number}",
        hostname=f"{fleet}-{number}.test",
        status="terminated" if end else "idle",
        termination_reason="idle_timeout" if end else "",
        is_shown=end is None,
        requisition={} if is_cloud else None,
        offer_data=Instance.dump_offer(Offer(*place, hardware, price)),
        total_blocks=blocks or len(hardware.gpus) or 1,
        requested_blocks=blocks,
        had_gpus=len(hardware.gpus),
        created_at=start,
        finished_at=end,
    )


def past_launch(instance, account, **fields):
    usual = {"machine_id": f"i-{instance.id.hex[:17]}", "closed_at": instance.finished_at}
    times = {"created_at": instance.created_at, "checked_at": instance.created_at}
    return Launch(
        instance=instance, account=account, offer_data=instance.offer_data, **usual | times | fields
    )


def past_run(instance, blocks, user, name, start, end=None, *, reason=JobReason.DONE_BY_RUNNER, **fields):
    """Its allocation, the run and its job, in the order in which to save them."""
    seat = Seat(as_coming_host(instance), tuple(blocks))
    spec, job_spec, demand, shape = _specs(len(seat.gpus))
    ended = _RUN_REASONS.get(reason.final_status, RunReason.JOB_FAILED)
    shared = {"project": instance.project, "submitted_at": start, "finished_at": end}
    run = Run(
        name=name,
        user=user,
        fleet=instance.fleet,
        spec=spec | {"run_name": name},
        repo_name="none",
        priority=0,
        status=ended.final_status if end else "running",
        reason=ended if end else "",
        triggered_at=start,
        processed_at=end or start,
        **shared,
    )
    job = Job(
        name=f"{name}-0-0",
        run=run,
        spec=job_spec | {"job_name": f"{name}-0-0"},
        demand=demand,
        shape=shape,
        placement=describe_placement(seat, {"container": None}),
        price=seat.price,
        status=reason.final_status if end else "running",
        reason=reason if end else "",
        **dict.fromkeys(("replica_num", "job_num", "submission_num", "deployment_num"), 0),
        **dict.fromkeys(("retry_window_from", "wait_until", "placed_at", "started_at"), start),
        **shared | fields,
    )
    job.allocation = Allocation(
        id=job.id,
        instance=instance,
        owner_id=run.id,
        blocks=list(blocks),
        started_at=start,
        released_at=end,
        ending="exited" if end else "",
    )
    return job.allocation, run, job


def past_sample(allocation, taken_at, percents):
    return UsageSample(
        allocation=allocation,
        taken_at=taken_at,
        cpu_percent=400,
        memory_bytes=2**35,
        working_set_bytes=2**35,
        gpu_busy_percent=list(percents),
        gpu_memory_bytes=[2**35] * len(percents),
    )


def save(*rows):
    for model in dict.fromkeys(map(type, rows)):
        model.objects.bulk_create([row for row in rows if type(row) is model], batch_size=500)


_RUN_REASONS = {"done": RunReason.ALL_JOBS_DONE, "terminated": RunReason.STOPPED_BY_USER}


@cache
def _specs(gpus):
    spec = RunSpec.model_validate(task("python train.py", name="past", resources={"gpu": gpus}))
    demand = build_demand(spec)
    return *(each.model_dump(mode="json") for each in (spec, build_job_specs(spec)[0], demand)), demand.shape
