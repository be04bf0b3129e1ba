"""From a placed job to what its host is to run."""

from collections.abc import Iterable, Mapping, Sequence
from uuid import UUID

from django.conf import settings

from dstackd.core.encryption import derive_secret
from dstackd.core.models import Secret
from dstackd.core.ssh_keys import generate_key_pair
from fleets.agent.protocol import Peers, Workload
from runs.containers import build_container
from runs.decisions.demand import PORT_VARIABLE
from runs.decisions.seats import Placed, Seat
from runs.interpolation import as_env_templates, literal, secret_names
from runs.models import Job
from runs.shells import SFTP_COMMAND, SHELL, VENV, VENV_VARIABLE
from runs.workload_code import CodeSupplies, build_code

PEER_PORT = 10022


def texts_with_secrets(job: Job) -> list[str]:
    """Those that may refer to one. The spec is not parsed: that may fail, but only for its own job."""
    fields = (job.spec.get("env"), job.spec.get("registry_auth"))
    return [str(text) for field in fields if isinstance(field, dict) for text in field.values()]


def load_secrets(project_id: UUID, texts: Iterable[str]) -> dict[str, str]:
    """The values of those of the project's secrets that `texts` refer to."""
    if not (names := {name for text in texts for name in secret_names(text)}):
        return {}
    return {
        secret.name: secret.value for secret in Secret.objects.filter(project_id=project_id, name__in=names)
    }


def build_workload(job: Job, placed: Placed, secrets: Mapping[str, str], supplies: CodeSupplies) -> Workload:
    """Raises `Refused` if a secret or the repo's credentials have been deleted."""
    spec, seat = job.job_spec, placed.seats[job.job_num]
    in_container = placed.fleet.runs_in_container(seat.host, needs_container=spec.needs_container)
    given_env = _dstack_variables(job, placed.seats) | ({VENV_VARIABLE: VENV} if in_container else {})
    given_env |= {PORT_VARIABLE: seat.port} if seat.port else {}
    own_env = as_env_templates({**placed.fleet.env, **spec.env}, secrets)
    host_gpus = seat.host.offer.hardware.gpus
    workload: Workload = {
        "container": None,
        "argv": spec.container_commands if in_container else spec.commands,
        "env": {name: literal(str(value)) for name, value in given_env.items()} | own_env,
        "working_dir": spec.working_dir,
        "files": {"DSTACK_MPI_HOSTFILE": _mpi_hostfile(placed.seats)},
        "code": build_code(job, supplies, in_container=in_container),
        "peers": _peers(job, placed.seats) if len(placed.seats) > 1 else None,
        "cpus": None if seat.is_whole_host else seat.host.layout.cpu_positions(seat.blocks),
        "gpus": seat.gpus,
        "gpu_vendor": host_gpus[0].vendor if host_gpus else None,
        "max_seconds": spec.max_duration,
        "stop_seconds": spec.stop_duration,
        "log_bytes_per_hour": settings.LOG_QUOTA_MIB * 2**20 or None,
    }
    if seat.host.offer.is_container:
        workload["in_image"] = {"user": str(spec.user) if spec.user else None}
    elif in_container:
        workload["container"] = build_container(spec, seat, secrets, placed.volumes_of(job.job_num))
    return workload


def _dstack_variables(job: Job, seats: Sequence[Seat]) -> dict[str, object]:
    return {
        "DSTACK_RUN_ID": job.run_id,
        "DSTACK_JOB_ID": job.id,
        "DSTACK_RUN_NAME": job.run.name,
        "DSTACK_REPO_ID": job.run.repo_name,
        "DSTACK_NODES_IPS": "\n".join(seat.host.internal_address for seat in seats),
        "DSTACK_MASTER_NODE_IP": seats[0].host.internal_address,
        "DSTACK_NODE_RANK": job.job_num,
        "DSTACK_NODES_NUM": len(seats),
        "DSTACK_GPUS_PER_NODE": len(seats[job.job_num].gpus),
        "DSTACK_GPUS_NUM": sum(len(seat.gpus) for seat in seats),
    }


def _peers(job: Job, seats: Sequence[Seat]) -> Peers:
    seed = derive_secret(f"nodes of {job.run_id}, {job.replica_num}, {job.submission_num}")
    keys = generate_key_pair("dstackd", seed=seed)
    return {
        "address": seats[job.job_num].host.internal_address,
        "port": PEER_PORT,
        "nodes": [{"address": seat.host.internal_address, "user": seat.host.user} for seat in seats],
        "private_key": keys.private,
        "public_key": keys.public,
        "shell": SHELL,
        "sftp_command": SFTP_COMMAND,
    }


def _mpi_hostfile(seats: Sequence[Seat]) -> str:
    lines = (seat.host.internal_address + (f" slots={len(seat.gpus)}" if seat.gpus else "") for seat in seats)
    return "".join(f"{line}\n" for line in lines)
