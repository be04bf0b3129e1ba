"""What holds in the database after every commit."""

from collections import Counter, defaultdict

from dstackd.core.models import Event, EventTarget
from fleets.models import Allocation, BlockClaim, Instance
from runs.models import Job, Run
from runs.statuses import FINAL_JOB_STATUSES, FINAL_RUN_STATUSES


def check_invariants():
    runs = _rows(Run, "status", "finished_at", "error_count")
    numbers = ("run_id", "replica_num", "job_num", "submission_num")
    jobs = _rows(Job, "status", "finished_at", "superseded", "allocation_id", *numbers)
    instances = _rows(Instance, "status", "total_blocks")
    allocations = _rows(Allocation, "instance_id", "blocks", "released_at", "ending")

    assert not any(run.error_count for run in runs), "A pass has crashed."
    _check_blocks(instances, allocations, jobs)
    _check_steps({Run: runs, Job: jobs, Instance: instances})
    _check_submissions(runs, jobs)
    _check_replicas(jobs, {row.id: row.instance_id for row in allocations})


def _rows(model, *columns):
    return list(model.objects.values_list("id", *columns, named=True))


def _check_blocks(instances, allocations, jobs):
    held = [row for row in allocations if row.released_at is None]
    claims = sorted((row.instance_id, block, row.id) for row in held for block in row.blocks)
    assert len({claim[:2] for claim in claims}) == len(claims), "A block has two owners."
    assert claims == sorted(BlockClaim.objects.values_list("instance_id", "block", "allocation_id"))
    assert {row.id for row in held} == {job.id for job in jobs if job.allocation_id and not job.finished_at}
    assert {row.instance_id for row in held} == {row.id for row in instances if row.status == "busy"}
    assert all(row.ending for row in allocations if row.released_at), "A block is freed under its workload."


def _check_steps(rows_by_model):
    """Each row's events lead from its creation to its status, by legal steps and without a gap."""
    # No join: these rows are never committed, so the planner takes the tables for empty.
    events = Event.objects.exclude(status="").values_list("id", "previous_status", "status")
    unread, steps = {event_id: step for event_id, *step in events}, defaultdict(list)
    for event_id, subject_id in EventTarget.objects.order_by("id").values_list("event_id", "subject_id"):
        if event_id in unread:  # An event is about its first target.
            steps[subject_id].append(unread.pop(event_id))
    for model, rows in rows_by_model.items():
        for row in rows:
            befores, afters = zip(*steps[row.id], strict=True)
            assert (*befores, row.status) == ("", *afters), f"A step of a {model.__name__} has no event."
            assert all(after in model.STEPS[before] for before, after in steps[row.id][1:])


def _check_submissions(runs, jobs):
    assert all((run.status in FINAL_RUN_STATUSES) == bool(run.finished_at) for run in runs)
    assert all((job.status in FINAL_JOB_STATUSES) == bool(job.finished_at) for job in jobs)
    finished = {run.id for run in runs if run.finished_at}
    counts = Counter((job.run_id, job.replica_num, job.job_num) for job in jobs)
    for job in jobs:
        is_latest = job.submission_num == counts[job.run_id, job.replica_num, job.job_num] - 1
        assert job.superseded != is_latest
        assert job.finished_at or is_latest, "A job has two live submissions."
        assert job.finished_at or job.run_id not in finished, "A job outlives its run."


def _check_replicas(jobs, instance_of):
    replicas = defaultdict(list)
    for job in jobs:
        replicas[job.run_id, job.replica_num, job.submission_num].append(instance_of.get(job.allocation_id))
    for hosts in replicas.values():
        assert len(set(hosts) - {None}) in (0, len(hosts)), "A replica is placed in part, or twice on a host."
