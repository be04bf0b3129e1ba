"""A replica that waits for cloud instances: from holding them to taking its seats there."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from fleets.allocations import allocate
from fleets.capacity import as_coming_host, load_held
from fleets.cloud.holds import Hold, hold_instances, let_go
from fleets.decisions.terminations import Termination
from fleets.instances import is_container
from fleets.models import Instance
from fleets.statuses import InstanceStatus
from fleets.volumes.claims import keep_volumes, load_volumes
from runs.containers import build_rental
from runs.decisions.candidates import Supply
from runs.decisions.demand import Asker, Demand
from runs.decisions.placement import decide_placements, decide_rented_seats
from runs.decisions.retry import pause_before
from runs.decisions.seats import SOON_WITHIN, Launching, NoRoom, Outlook, Placed, Seat, Waiting
from runs.lanes import UNFILED
from runs.models import Job
from runs.seating import Provisions, fail_replica, failing_if_unbuilt, note_seat, seat_replica
from runs.specs.extras import cloud_tags
from runs.statuses import JobReason, JobStatus
from runs.workloads import load_secrets, texts_with_secrets

LAUNCH_CHECK_INTERVAL = timedelta(seconds=5)  # Instances announce their steps. This is for a lost nudge.

_REASONS: dict[str, JobReason] = {
    Termination.NOT_UP_IN_TIME: JobReason.NOT_UP_IN_TIME,
    Termination.INTERRUPTED: JobReason.INTERRUPTED,
    Termination.BAD_IMAGE: JobReason.CREATING_CONTAINER_ERROR,
}


def start_launches(
    changes: Changes, replicas: Sequence[tuple[Sequence[Job], Launching]], *, now: datetime
) -> bool:
    """Take them off the queue. Their jobs stay `submitted` until the cloud has given every machine.

    Say whether all have taken the room that they were given.
    """
    if not replicas:
        return True
    masters = [jobs[0] for jobs, _ in replicas]
    logins = [text for job in masters if job.spec.get("registry_auth") for text in texts_with_secrets(job)]
    secrets = load_secrets(masters[0].project_id, logins)
    holders, holds = [], []
    for jobs, launching in replicas:
        with failing_if_unbuilt(changes, jobs, now=now):
            holds.append(_as_hold(jobs, launching, secrets))
            holders.append((jobs, launching))
    for (jobs, launching), instances in zip(holders, hold_instances(changes, holds, now=now), strict=True):
        for job, instance in zip(jobs, instances, strict=True):
            changes.update(job, awaited_id=instance.id, waits_for=f"Instance {instance} is being launched")
            changes.update(job, gpu_name=launching.gpu_name, gpu_count=launching.gpu_count, turn=UNFILED)
        _keep_volumes(changes, jobs[0], now)
        changes.update(
            jobs[0].run, fleet_id=instances[0].fleet_id, due_at=now + LAUNCH_CHECK_INTERVAL, processed_at=now
        )
    return len(holds) == len(replicas)


def follow_launches(changes: Changes, jobs: Sequence[Job], *, now: datetime) -> None:
    """`jobs` are one replica's, and each awaits an instance."""
    awaited = Instance.objects.select_related("fleet").locked().in_bulk([job.awaited_id for job in jobs])
    instances = [awaited[job.awaited_id] for job in jobs]
    if lost := [instance for instance in instances if instance.termination_reason]:
        cause = min(lost, key=lambda instance: instance.termination_reason == Termination.FIRST_FAILED)
        _take_loss(changes, jobs, cause, now)
    elif all(instance.status == InstanceStatus.IDLE for instance in instances):
        _take_seats(changes, jobs, instances, now)
    else:
        _keep_volumes(changes, jobs[0], now)
        _follow_boot(changes, jobs, instances, now)


def stop_awaiting(changes: Changes, jobs: Sequence[Job], *, now: datetime) -> None:
    if awaiting := [job for job in jobs if job.awaited_id]:
        let_go(changes, [job.awaited_id for job in awaiting if job.awaited_id], jobs[0].run_id, now=now)
        for job in awaiting:
            changes.update(job, awaited_id=None)


def _follow_boot(changes: Changes, jobs: Sequence[Job], instances: Sequence[Instance], now: datetime) -> None:
    if jobs[0].status == JobStatus.SUBMITTED and all(it.status != InstanceStatus.PENDING for it in instances):
        for job, instance in zip(jobs, instances, strict=True):
            host = as_coming_host(instance)
            note_seat(changes, job, Seat(host, host.layout.all_blocks[: instance.held_blocks]), None, now=now)


def _keep_volumes(changes: Changes, master: Job, now: datetime) -> None:
    if master.has_volumes:
        keep_volumes(changes, master.project_id, Demand.model_validate(master.demand).mounts.names, now=now)


def _as_hold(jobs: Sequence[Job], launching: Launching, secrets: Mapping[str, str]) -> Hold:
    run = jobs[0].run
    profile = run.run_spec.merged_profile
    extras = {"tags": cloud_tags(profile.tags), "idle_duration": profile.idle_duration}
    rents = launching.requisition.why_no_containers is None
    return Hold(
        run,
        run.project_id,
        launching.fleet,
        [seat.host.id for seat in launching.seats],
        len(jobs) - len(launching.seats),
        launching.requisition.model_copy(update=extras),
        launching.expected,
        launching.blocks,
        [build_rental(job.job_spec, secrets, launching.mountable) for job in jobs] if rents else (),
    )


def _take_loss(changes: Changes, jobs: Sequence[Job], lost: Instance, now: datetime) -> None:
    master, why = jobs[0], lost.status_message or f"Instance '{lost}' was terminated."
    reason = _REASONS.get(lost.termination_reason, JobReason.NO_CAPACITY)
    if (
        reason is not JobReason.NO_CAPACITY
        or master.status != JobStatus.SUBMITTED
        or master.wait_until <= now
    ):
        fail_replica(changes, jobs, reason, why, now=now)
        return
    # The same submission goes back to its place in the queue, where only its launches are paced.
    stop_awaiting(changes, jobs, now=now)
    count = master.failed_launches + 1
    launch_after = now + pause_before(count)
    for job in jobs:
        changes.update(job, failed_launches=count, launch_after=launch_after, waits_for=why)
    changes.record(f"The next launch is not before {launch_after:%Y-%m-%d %H:%M:%S} UTC. {why}", master)
    changes.nudge(Task.PROCESS_DOMAIN, master.project_id)


def _take_seats(changes: Changes, jobs: Sequence[Job], instances: Sequence[Instance], now: datetime) -> None:
    master, demand = jobs[0], Demand.model_validate(jobs[0].demand)
    fleet = load_held(instances[0].fleet, [instance.id for instance in instances])
    if is_container(instances[0]):
        decision = decide_rented_seats(fleet, [instance.id for instance in instances], demand)
    else:
        supply = Supply([fleet], volumes=load_volumes(master.project_id, demand.mounts.names))
        waiting = Waiting(master.id, (master.shape, Asker(master.project.name, may_use_local=False)), demand)
        decision = decide_placements([waiting], supply)[master.id]
    if isinstance(decision, Placed):
        provisions = Provisions.load(master.project_id, [(master, decision)])
        allocate(changes, seat_replica(changes, jobs, decision, provisions, now=now))
    elif isinstance(decision, NoRoom) and (
        decision.outlook is not Outlook.SOON
        or now - (master.placed_at or master.submitted_at) > 2 * SOON_WITHIN
    ):
        fail_replica(changes, jobs, decision.reason, decision.why, now=now)
