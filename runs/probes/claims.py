"""Who runs which probe. All of it is in the job's row, so any number of probers can share the work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID, uuid4

from django.db import transaction
from django.db.models import Q, QuerySet

from dstackd.core.changes import Changes, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.prepared import prepared
from dstackd.core.text import storable
from runs.decisions.probes import ProbeResult, ProbeSpec, is_ready, why_failing
from runs.models import Job
from runs.probes.schedule import PORT_CHECK, Finding, Verdict, count, decide_pause
from runs.statuses import JobStatus

LEASE = timedelta(seconds=10)
BATCH_SIZE = 50
MISSES_TO_TELL = 3  # Fewer are usual while a job ends.
_NO_MACHINE = UUID(int=0)


class Entry(ProbeResult):
    """One of `Job.probe_results`."""

    due_at: str | None  # While it is claimed, when the claim lapses. None once it has served its purpose.
    claim: str | None
    misses: int  # Tries in a row that did not reach the replica.


@dataclass(frozen=True)
class Claim:
    job_id: UUID
    index: int
    token: str
    port: int
    probe: ProbeSpec | None  # None only asks whether the port is open.


def next_due_at(machine_id: UUID | None = None) -> datetime | None:
    return next(iter(_first_due_at(machine_id or _NO_MACHINE)), None)


@prepared
def _first_due_at(machine_id: UUID) -> QuerySet[Job, datetime | None]:
    jobs = _probed().filter(_reachable_from(machine_id))
    return jobs.order_by("probe_due_at").values_list("probe_due_at", flat=True)[:1]


@prepared
def overdue_job_ids(now: datetime) -> QuerySet[Job, UUID]:
    return Job.objects.filter(probe_due_at__lte=now).values_list("id", flat=True)


def probed_job_ids() -> list[UUID]:
    return list(_probed().values_list("id", flat=True))


@transaction.atomic
def claim_due(now: datetime, machine_id: UUID | None = None) -> list[Claim]:
    # Waiting for a loop's rows could deadlock.
    jobs = (
        _locked(skip_locked=True)
        .filter(_reachable_from(machine_id), probe_due_at__lte=now)
        .order_by("probe_due_at")
    )
    return [claim for job in jobs[:BATCH_SIZE] for claim in _claim_probes_of(job, now)]


def renew(claim: Claim, now: datetime) -> bool:
    """Return whether it is still held."""
    with _holding(claim, now) as held:
        if held is not None:
            held.entry["due_at"] = (now + LEASE).isoformat()
        return held is not None


def settle(claim: Claim, finding: Finding, now: datetime) -> None:
    """Count the finding, unless the claim has lapsed or the job is ending."""
    with _holding(claim, now) as held:
        if held is None:
            return
        job, entry = held.job, held.entry
        before = _meaning(job)
        result = count(entry, finding)
        starting_for = None if job.registered_at else now - (job.started_at or now)
        pause = decide_pause(claim.probe or PORT_CHECK, result, finding.verdict, starting_for=starting_for)
        misses = entry["misses"] + 1 if finding.verdict is Verdict.UNKNOWN else 0
        due_at = None if pause is None else (now + pause).isoformat()
        job.probe_results[claim.index] = Entry(**result, due_at=due_at, claim=None, misses=misses)
        if misses == MISSES_TO_TELL:
            held.changes.record(f"Replica cannot be probed for now. {storable(finding.detail)}", job)
        if job.registered_at and not entry["failures"] and result["failures"]:
            held.changes.record(f"Replica's probe {result['problem']}", job)
        if _meaning(job) != before:
            held.changes.nudge(Task.PROCESS_RUN, job.run_id)


def _meaning(job: Job) -> bool:
    """What the run's loop asks of the results."""
    if job.registered_at is None:
        return is_ready(job.job_spec.probes, job.probe_results)
    return why_failing(job.probe_results) is not None


def _claim_probes_of(job: Job, now: datetime) -> list[Claim]:
    if job.status != JobStatus.RUNNING or job.allocation is None or job.allocation.port is None:
        Job.objects.filter(id=job.id).update(probe_due_at=None)
        return []
    probes: list[ProbeSpec | None] = [*job.job_spec.probes] or [None]
    job.probe_results = job.probe_results or [
        Entry(successes=0, failures=0, problem="", due_at=now.isoformat(), claim=None, misses=0)
        for _ in probes
    ]
    claims = []
    for index, (probe, entry) in enumerate(zip(probes, job.probe_results, strict=True)):
        if entry["due_at"] and datetime.fromisoformat(entry["due_at"]) <= now:
            claims.append(Claim(job.id, index, uuid4().hex, job.allocation.port, probe))
            entry.update(claim=claims[-1].token, due_at=(now + LEASE).isoformat())
    _store(job)
    return claims


@dataclass(frozen=True)
class _Held:
    changes: Changes
    job: Job
    entry: Entry


@contextmanager
def _holding(claim: Claim, now: datetime) -> Iterator[_Held | None]:
    """Lock the job, and store its results afterwards."""
    with atomic_changes() as changes:
        job = _locked().filter(id=claim.job_id, status=JobStatus.RUNNING).first()
        entry = job.probe_results[claim.index] if job else None
        # After a lapse this process may have stood still, so its timeouts say nothing of the replica.
        if job and entry and entry["claim"] == claim.token and now < datetime.fromisoformat(entry["due_at"]):
            yield _Held(changes, job, entry)
            _store(job)
        else:
            yield None


def _store(job: Job) -> None:
    times = (datetime.fromisoformat(entry["due_at"]) for entry in job.probe_results if entry["due_at"])
    Job.objects.filter(id=job.id).update(
        probe_results=job.probe_results, probe_due_at=min(times, default=None)
    )


def _probed() -> QuerySet[Job]:
    return Job.objects.filter(probe_due_at__isnull=False)


def _reachable_from(machine_id: UUID | None) -> Q:
    """A machine of the local fleet is reached only by its own workers."""
    column = "allocation__instance__local_machine_id"
    return Q((column, None)) | Q((column, machine_id))


def _locked(*, skip_locked: bool = False) -> QuerySet[Job]:
    jobs = _probed().select_related("allocation").defer("allocation__encrypted_workload")
    return jobs.select_for_update(no_key=True, skip_locked=skip_locked, of=["self"])
