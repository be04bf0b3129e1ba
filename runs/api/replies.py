"""The shapes of runs and their plans on the wire."""

from collections.abc import Sequence
from datetime import datetime
from typing import Annotated, Literal, NotRequired
from uuid import UUID

from typing_extensions import TypedDict

from backends.types import BackendType
from backends.wire import InstanceTypeReply, OfferReply
from dstackd.core.api.wire import Json, PlanAction
from dstackd.core.specs.schemas import holding
from runs.job_specs import JobSpec
from runs.specs.run import RunSpec
from runs.statuses import JobReason, JobStatus, RunReason, RunStatus

DumpedRunSpec = Annotated[Json, holding(RunSpec)]


class SshProxyReply(TypedDict):
    """The server's SSH endpoint, which serves as a jump host to the job."""

    hostname: str
    port: int
    username: str


class ProvisioningReply(TypedDict):
    """The job's share of an instance."""

    backend: BackendType
    instance_type: InstanceTypeReply
    instance_id: str
    hostname: str | None
    internal_ip: str | None
    region: str
    availability_zone: str | None
    price: float
    """In dollars an hour."""
    username: str
    ssh_port: int
    dockerized: bool
    ssh_proxy: SshProxyReply


class RuntimeReply(TypedDict):
    network_mode: Literal["host", "bridge"]
    cpu: int
    gpu: int
    memory: float
    """In GB."""
    offer: OfferReply
    ports: NotRequired[dict[str, int]]
    """The host's port for each of the job's."""


class ProbeReply(TypedDict):
    success_streak: int


class SubmissionReply(TypedDict):
    """One attempt at a job."""

    id: UUID
    """The `job_submission_id` of `logs/poll`."""
    submission_num: int
    deployment_num: int
    submitted_at: datetime
    last_processed_at: datetime
    finished_at: datetime | None
    status: Annotated[str, holding(JobStatus)]
    status_message: str
    termination_reason: Annotated[str, holding(JobReason)] | None
    termination_reason_message: str | None
    error: str | None
    exit_status: int | None
    probes: list[ProbeReply]
    inactivity_secs: int | None
    job_provisioning_data: Annotated[Json, holding(ProvisioningReply)] | None
    job_runtime_data: Annotated[Json, holding(RuntimeReply)] | None


class JobReply(TypedDict):
    """One node of a task, or one replica of a service."""

    job_spec: Annotated[Json, holding(JobSpec)]
    job_submissions: list[SubmissionReply]
    """The latest comes last."""


class ServiceModelReply(TypedDict):
    name: str
    base_url: str
    type: Literal["chat"]


class ServiceReply(TypedDict):
    url: str
    """A path on this server, or a gateway's URL."""
    model: ServiceModelReply | None
    options: Json


class RunFleetReply(TypedDict):
    id: UUID
    name: str


class RunReply(TypedDict):
    id: UUID
    version: int
    """Rises with each step of the run or of one of its jobs. `runs/wait` takes it."""
    project_name: str
    user: str
    fleet: RunFleetReply | None
    submitted_at: datetime
    last_processed_at: datetime
    status: Annotated[str, holding(RunStatus)]
    """`done`, `failed` and `terminated` are final."""
    status_message: str
    """For people: why it waits, for one."""
    termination_reason: Annotated[str, holding(RunReason)] | None
    error: str | None
    run_spec: DumpedRunSpec
    jobs: list[JobReply]
    latest_job_submission: SubmissionReply | None
    cost: float
    """In dollars, so far."""
    service: ServiceReply | None
    deployment_num: int
    deleted: bool
    next_triggered_at: datetime | None


class DeploymentReply(TypedDict):
    deployment_num: int
    created_at: datetime
    user: str
    changes: str
    """The fields that differ from the deployment before."""
    completed: bool
    run_spec: DumpedRunSpec


class JobPlanReply(TypedDict):
    job_spec: JobSpec
    offers: list[OfferReply]
    """The best ones, up to `max_offers`."""
    total_offers: int
    max_price: float | None
    backend_problems: Sequence[str]
    """Names each backend whose offers are missing or old."""
    no_offers_reason: str | None


class RunPlanReply(TypedDict):
    project_name: str
    user: str
    run_spec: DumpedRunSpec
    effective_run_spec: DumpedRunSpec
    """With the server's defaults and policies applied."""
    job_plans: list[JobPlanReply]
    current_resource: RunReply | None
    """The run that has this name. To update it, send it to `runs/apply`."""
    action: PlanAction
