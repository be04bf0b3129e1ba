"""What the database says of the active services, as plain values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from dstackd.core.text import as_sentences
from fleets.models import Allocation
from runs.decisions.probes import why_failing
from runs.models import Job, Run, Service
from runs.specs.service import ServiceConfiguration
from runs.statuses import JobStatus, RunStatus


@dataclass(frozen=True)
class ServiceRecord:
    run_id: UUID
    project: str
    name: str
    submitted_at: datetime
    deployment_nums: tuple[int, int]  # The latest, and the one that a halted rollout falls back on.
    configuration: ServiceConfiguration
    gateway_url: str | None
    has_scaling: bool
    can_be_at_zero: bool
    is_stopping: bool
    why_unready: str


def load_services(known: Mapping[UUID, ServiceRecord], served_ids: Collection[UUID]) -> list[ServiceRecord]:
    """Specs are read only where those `known` are out of date."""
    columns = ("run_id", "run__project__name", "run__name", "run__submitted_at", "run__status", "note")
    rows = Service.objects.filter(run__finished_at=None).values_list(
        *columns, "run__deployment_num", "stable_num", "is_on_gateway", "url", named=True
    )
    problems = _load_probe_problems([row.run_id for row in rows if row.run_id not in served_ids])
    records = []
    for row in rows:
        nums, old = (row.run__deployment_num, row.stable_num), known.get(row.run_id)
        if old is not None and old.deployment_nums == nums:
            configuration, has_scaling, can_be_at_zero = (
                old.configuration,
                old.has_scaling,
                old.can_be_at_zero,
            )
        else:
            configuration, has_scaling, can_be_at_zero = _read_specs(row.run_id, row.stable_num)
        reasons = (f"It is {row.run__status}", row.note, problems.get(row.run_id))
        records.append(
            ServiceRecord(
                run_id=row.run_id,
                project=row.run__project__name,
                name=row.run__name,
                submitted_at=row.run__submitted_at,
                deployment_nums=nums,
                configuration=configuration,
                gateway_url=row.url if row.is_on_gateway else None,
                has_scaling=has_scaling,
                can_be_at_zero=can_be_at_zero,
                is_stopping=row.run__status == RunStatus.TERMINATING,
                why_unready=as_sentences(*reasons),
            )
        )
    return records


def load_allocations(job_ids: Collection[UUID]) -> list[Allocation]:
    return list(
        Allocation.objects.filter(id__in=job_ids).select_related("instance").defer("encrypted_workload")
    )


def _read_specs(run_id: UUID, stable_num: int) -> tuple[ServiceConfiguration, bool, bool]:
    """The latest configuration, and whether it or the stable one scales, and does so to zero."""
    run = Run.objects.get(id=run_id)
    specs = [run.run_spec, *(stable.run_spec for stable in run.deployments.filter(num=stable_num))]
    services = [spec.configuration for spec in specs if isinstance(spec.configuration, ServiceConfiguration)]
    scaled = [each.replica_groups for each in services if any(group.scaling for group in each.replica_groups)]
    return services[0], bool(scaled), any(not any(group.replicas.min for group in each) for each in scaled)


def _load_probe_problems(run_ids: Collection[UUID]) -> dict[UUID, str]:
    jobs = Job.objects.filter(run_id__in=run_ids, superseded=False, status=JobStatus.RUNNING)
    return {
        run_id: f"Replica {num} has not passed its probes yet. {why_failing(results, times=1) or ''}".strip()
        for run_id, num, results in jobs.values_list("run_id", "replica_num", "probe_results")
    }
