"""Loads what cost money in some time, and who held it, as plain values."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import groupby
from operator import itemgetter
from typing import Any
from uuid import UUID

from django.conf import settings
from django.db.models import Q

from dstackd.usage.metering import (
    SAMPLE_REACH,
    Asset,
    Kind,
    Span,
    Stretch,
    Tenancy,
    decide_stretches,
    gpu_type,
)
from fleets.models import Fleet, FleetKind, Instance, Launch, PriceChange, UsageSample
from fleets.models.volumes import Volume
from runs.models import Job


@dataclass
class Survey:
    """A launch or volume costs money from its start, but only its provider's answer shows that it does."""

    window: Span
    overdue_ids: Collection[str]  # Those that had no answer when the ledger passed them.
    assets: list[Asset] = field(default_factory=list)
    unbilled_ids: list[str] = field(default_factory=list)

    def span_of(self, row_id: UUID, start: datetime, end: datetime | None) -> Span:
        earliest = start if str(row_id) in self.overdue_ids else self.window.start
        return Span(start, end or self.window.end).within(Span(earliest, self.window.end))

    def concerns(self, end_field: str) -> Q:
        lasts = Q(**{end_field: None}) | Q(**{f"{end_field}__gt": self.window.start})
        return Q(created_at__lt=self.window.end) & (lasts | Q(id__in=self.overdue_ids))


def survey_assets(window: Span, overdue_ids: Collection[str]) -> Survey:
    survey, jobs = Survey(window, set(overdue_ids)), _load_jobs(window)
    _add_hosts(survey, jobs)
    _add_cloud_machines(survey, jobs)
    _add_volumes(survey)
    return survey


def first_cost_at() -> datetime | None:
    starts = (
        model.objects.order_by("created_at").values_list("created_at", flat=True)
        for model in (Instance, Volume)
    )
    return min(filter(None, (start.first() for start in starts)), default=None)


@dataclass(frozen=True)
class _Job:
    tenancy: Tenancy
    starting_price: float | None  # Set if it never got its blocks. Then only its price tells its share.

    def on_machine(self, price: float, gpus: int) -> Tenancy:
        if self.starting_price is None:
            return self.tenancy
        share = self.starting_price / price if price else self.tenancy.gpus / max(gpus, 1)
        return replace(self.tenancy, share=share)


_Jobs = Mapping[str, Sequence[_Job]]  # By instance.


def _add_hosts(survey: Survey, jobs: _Jobs) -> None:
    fleets = Fleet.objects.filter(kind__in=[FleetKind.SSH, FleetKind.LOCAL])
    hosts = Instance.objects.filter(survey.concerns("finished_at"), fleet__in=fleets)
    prices: defaultdict[UUID, list[tuple[datetime, float]]] = defaultdict(list)
    for change in PriceChange.objects.filter(instance__in=hosts).order_by("id"):
        prices[change.instance_id].append((change.since, change.price))
    for host_id, project_id, offer, start, end in hosts.values_list(
        "id", "project_id", "offer_data", "created_at", "finished_at"
    ):
        gpus = offer["hardware"]["gpus"] if offer else ()
        tenancies = [job.tenancy for job in jobs.get(str(host_id), ())]
        span = survey.span_of(host_id, start, end)
        survey.assets.append(
            Asset(span, project_id, Kind.IDLE, prices[host_id], len(gpus), gpu_type(gpus), tenancies)
        )


def _add_cloud_machines(survey: Survey, jobs: _Jobs) -> None:
    launches = Launch.objects.filter(survey.concerns("closed_at")).values_list(
        *("id", "instance_id", "instance__project_id", "instance__fleet__kind"),
        *("machine_id", "offer_data", "created_at", "closed_at"),
    )
    for launch_id, instance_id, project_id, fleet_kind, machine_id, offer, start, end in launches:
        if machine_id:
            price, gpus = offer["price"], offer["hardware"]["gpus"]
            tenancies = [job.on_machine(price, len(gpus)) for job in jobs.get(str(instance_id), ())]
            kind = Kind.GATEWAY if fleet_kind == FleetKind.GATEWAY else Kind.IDLE
            span = survey.span_of(launch_id, start, end)
            survey.assets.append(
                Asset(span, project_id, kind, [(start, price)], len(gpus), gpu_type(gpus), tenancies)
            )
        elif end is None:
            survey.unbilled_ids.append(str(launch_id))


def _add_volumes(survey: Survey) -> None:
    volumes = Volume.objects.filter(survey.concerns("deleted_at"))
    for volume_id, project_id, price, start, end in volumes.values_list(
        "id", "project_id", "price", "created_at", "deleted_at"
    ):
        if price is not None:
            span = survey.span_of(volume_id, start, end)
            survey.assets.append(Asset(span, project_id, Kind.VOLUME, [(start, price)]))
        elif end is None:
            survey.unbilled_ids.append(str(volume_id))


def _load_jobs(window: Span) -> _Jobs:
    placed = Job.objects.filter(placed_at__lt=window.end, placement__isnull=False).values_list(
        "id", "project_id", "run__user_id", "placement", "placed_at", "finished_at"
    )
    # Two searches of the index. For an OR, SQLite would read every job.
    rows: list[Any] = list(
        placed.filter(finished_at=None).union(placed.filter(finished_at__gt=window.start), all=True)
    )
    stretches = _load_stretches(window) if rows else {}
    jobs: defaultdict[str, list[_Job]] = defaultdict(list)
    for job_id, project_id, user_id, placement, start, end in rows:
        machine, runtime = placement["job_provisioning_data"], placement["job_runtime_data"]
        gpus = machine["instance_type"]["resources"]["gpus"]
        share = runtime["offer"]["blocks"] / runtime["offer"]["total_blocks"] if runtime else 0.0
        span = Span(start, end or window.end)
        tenancy = Tenancy(
            span, project_id, user_id, share, len(gpus), gpu_type(gpus), stretches.get(job_id, ())
        )
        jobs[machine["instance_id"]].append(_Job(tenancy, None if runtime else machine["price"]))
    return jobs


def _load_stretches(window: Span) -> dict[UUID, list[Stretch]]:
    """By job, which shares its id with its allocation."""
    interval = settings.METRICS_INTERVAL
    samples = (
        UsageSample.objects.filter(
            taken_at__gt=window.start - interval * SAMPLE_REACH, taken_at__lt=window.end
        )
        .exclude(gpu_busy_percent=[])
        .order_by("allocation_id", "taken_at")
        .values_list("allocation_id", "taken_at", "gpu_busy_percent")
    )
    return {
        job_id: decide_stretches((sample[1:] for sample in of_job), interval=interval)
        for job_id, of_job in groupby(samples.iterator(), itemgetter(0))
    }
