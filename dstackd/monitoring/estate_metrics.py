"""The metrics of instances, runs and jobs. Their names, types and labels are dstack's."""

from collections import Counter, defaultdict
from datetime import datetime
from typing import Any

from django.db.models import Count, OuterRef, Subquery

from dstackd.core.models import Project, User
from dstackd.monitoring.cpu_times import count_cpu_times
from dstackd.monitoring.exposition import Metric, Page, label
from fleets.models import Instance, UsageSample
from fleets.statuses import InstanceStatus
from runs.models import Job, Run
from runs.statuses import JobStatus, RunStatus

MIB = 2**20

INSTANCE_DURATION = Metric("dstack_instance_duration_seconds_total", "counter", "The instance's age.")
INSTANCE_PRICE = Metric("dstack_instance_price_dollars_per_hour", "gauge", "What the instance costs.")
INSTANCE_GPUS = Metric("dstack_instance_gpu_count", "gauge", "The instance's GPUs.")
RUNS = Metric("dstack_run_count_total", "counter", "Runs ever submitted.")
ENDED_RUNS = {
    status: Metric(f"dstack_run_count_{status}_total", "counter", f"Runs that ended as {status}.")
    for status in (RunStatus.TERMINATED, RunStatus.FAILED, RunStatus.DONE)
}
JOB_DURATION = Metric("dstack_job_duration_seconds_total", "counter", "Time since the job was submitted.")
JOB_PRICE = Metric("dstack_job_price_dollars_per_hour", "gauge", "What the job's share of a host costs.")
JOB_GPUS = Metric("dstack_job_gpu_count", "gauge", "The job's GPUs.")
JOB_CPUS = Metric("dstack_job_cpu_count", "gauge", "The job's CPUs.")
JOB_CPU_TIME = Metric("dstack_job_cpu_time_seconds_total", "counter", "CPU time, added up from samples.")
JOB_MEMORY = Metric("dstack_job_memory_total_bytes", "gauge", "The job's share of memory.")
JOB_MEMORY_USED = Metric("dstack_job_memory_usage_bytes", "gauge", "Memory in use, with the cache.")
JOB_WORKING_SET = Metric("dstack_job_memory_working_set_bytes", "gauge", "Memory in use, without the cache.")
GPU_BUSY = Metric("dstack_job_gpu_usage_ratio", "gauge", "How busy the GPU is, from 0 to 1.")
GPU_MEMORY = Metric("dstack_job_gpu_memory_total_bytes", "gauge", "The GPU's memory.")
GPU_MEMORY_USED = Metric("dstack_job_gpu_memory_usage_bytes", "gauge", "The GPU's memory in use.")
DCGM_BUSY = Metric("DCGM_FI_DEV_GPU_UTIL", "gauge", "How busy the GPU is, in percent.")
DCGM_MEMORY_USED = Metric("DCGM_FI_DEV_FB_USED", "gauge", "The GPU's memory in use, in MiB.")

_PLACED = (JobStatus.PROVISIONING, JobStatus.PULLING, JobStatus.RUNNING, JobStatus.TERMINATING)


def add_estate_metrics(page: Page, *, now: datetime) -> None:
    _add_instances(page, now)
    _add_run_counts(page)
    _add_jobs(page, now)


def _add_instances(page: Page, now: datetime) -> None:
    instances = Instance.objects.existing().listed().exclude(status=InstanceStatus.PENDING)
    columns = ("id", "name", "created_at", "offer_data", "project__name", "fleet_id", "fleet__name")
    for row in instances.values_list(*columns, named=True):
        offer = Instance.read_offer(row.offer_data) if row.offer_data else None
        gpus = offer.hardware.gpus if offer else ()
        labels = label(
            dstack_project_name=row.project__name,
            dstack_fleet_name=row.fleet__name,
            dstack_fleet_id=row.fleet_id,
            dstack_instance_name=row.name,
            dstack_instance_id=row.id,
            dstack_instance_type=offer.instance_type if offer else "",
            dstack_backend=offer.backend if offer else "",
            dstack_gpu=gpus[0].name if gpus else "",
        )
        page.add(INSTANCE_DURATION, labels, (now - row.created_at).total_seconds())
        page.add(INSTANCE_PRICE, labels, offer.price if offer else 0)
        page.add(INSTANCE_GPUS, labels, len(gpus))


def _add_run_counts(page: Page) -> None:
    rows = list(Run.objects.values_list("project_id", "user_id", "status").annotate(count=Count("*")))
    projects = dict(Project.objects.values_list("id", "name"))
    users = dict(User.objects.values_list("id", "name"))
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)  # A deleted user's name may be used again.
    for project_id, user_id, status, count in rows:
        labels = label(dstack_project_name=projects[project_id], dstack_user_name=users[user_id])
        counts[labels][status] += count
    for labels, by_status in counts.items():
        page.add(RUNS, labels, by_status.total())
        for status, metric in ENDED_RUNS.items():
            page.add(metric, labels, by_status[status])


def _add_jobs(page: Page, now: datetime) -> None:
    jobs = Job.objects.filter(run__finished_at=None, status__in=_PLACED, placement__isnull=False)
    latest = UsageSample.objects.filter(allocation_id=OuterRef("id")).order_by("-taken_at").values("id")[:1]
    latest_ids = jobs.annotate(sample_id=Subquery(latest)).values("sample_id")
    samples = {sample.allocation_id: sample for sample in UsageSample.objects.filter(id__in=latest_ids)}
    cpu_times = count_cpu_times(jobs)
    own = ("id", "name", "job_num", "replica_num", "submitted_at", "price", "placement", "project__name")
    of_run = ("run_id", "run__name", "run__user__name", "run__spec__configuration__type")
    for row in jobs.values_list(*own, *of_run, named=True):
        machine = row.placement["job_provisioning_data"]
        share = machine["instance_type"]["resources"]
        labels = _job_labels(row, machine["backend"], share["gpus"][0]["name"] if share["gpus"] else "")
        page.add(JOB_DURATION, labels, (now - row.submitted_at).total_seconds())
        page.add(JOB_PRICE, labels, row.price)
        page.add(JOB_GPUS, labels, len(share["gpus"]))
        page.add(JOB_CPUS, labels, share["cpus"])
        page.add(JOB_MEMORY, labels, share["memory_mib"] * MIB)
        if row.id in cpu_times:
            page.add(JOB_CPU_TIME, labels, cpu_times[row.id])
        if sample := samples.get(row.id):
            _add_sample(page, labels, sample, share["gpus"])


def _job_labels(row: Any, backend: str, gpu: str) -> str:
    return label(
        dstack_project_name=row.project__name,
        dstack_user_name=row.run__user__name,
        dstack_run_name=row.run__name,
        dstack_run_id=row.run_id,
        dstack_job_name=row.name,
        dstack_job_id=row.id,
        dstack_job_num=row.job_num,
        dstack_replica_num=row.replica_num,
        dstack_run_type=row.run__spec__configuration__type,
        dstack_backend=backend,
        dstack_gpu=gpu,
    )


def _add_sample(page: Page, labels: str, sample: UsageSample, gpus: list[dict[str, Any]]) -> None:
    """A reading that the host's tool did not give is left out."""
    page.add(JOB_MEMORY_USED, labels, sample.memory_bytes)
    page.add(JOB_WORKING_SET, labels, sample.working_set_bytes)
    readings = zip(gpus, sample.gpu_busy_percent, sample.gpu_memory_bytes, strict=False)
    for number, (gpu, percent, used) in enumerate(readings):
        own, as_dcgm = f'{labels},dstack_gpu_num="{number}"', f'{labels},gpu="{number}"'
        page.add(GPU_MEMORY, own, gpu["memory_mib"] * MIB)
        if percent is not None:
            page.add(GPU_BUSY, own, percent / 100)
            page.add(DCGM_BUSY, as_dcgm, percent)
        if used is not None:
            page.add(GPU_MEMORY_USED, own, used)
            page.add(DCGM_MEMORY_USED, as_dcgm, used // MIB)
