"""What each job of a run is to do: the run's spec, with every default resolved. The fields are the wire's."""

import shlex
from collections.abc import Sequence
from datetime import timedelta

from django.conf import settings

from backends.offers import FEW_VOLUMES, Feature
from backends.options import BackendOptionsList
from backends.resources import ResourcesSpec
from dstackd.core.errors import Refused
from dstackd.core.specs.base import Spec
from fleets.specs.mounts import InstanceMount, Mount, VolumeMount
from fleets.specs.profile import Profile, StartupOrder, UtilizationPolicy
from runs.decisions.demand import PORT_VARIABLE, Demand
from runs.decisions.mounts import volume_name
from runs.decisions.probes import ProbeSpec, resolve_probes
from runs.decisions.retry import RetryRule
from runs.dev_environments import dev_commands
from runs.interpolation import fill
from runs.shells import ACTIVATE_VENV, VENV
from runs.specs.base import BaseRunConfiguration, RegistryAuth, UnixUser
from runs.specs.code import ExistingRepoAction, FileArchiveMapping, RemoteRepoData, RepoData
from runs.specs.dev_environment import DevEnvironmentConfiguration
from runs.specs.groups import DEFAULT_GROUP_NAME
from runs.specs.run import RunSpec
from runs.specs.service import ServiceConfiguration
from runs.specs.task import TaskConfiguration

DEFAULT_REPO_DIR = "/workflow"  # For a repo that came without `repos`, as in dstack.
DEFAULT_STOP_SECONDS = 300
UNNAMED = "dry-run"

# Not `&&` between the commands, which would switch off a `set -e` inside them.
_STOP_ON_FAILURE = 'dstackd_status=$?; [ "$dstackd_status" = 0 ] || exit "$dstackd_status"'


class Requirements(Spec):
    resources: ResourcesSpec
    max_price: float | None
    spot: bool | None
    reservation: str | None
    multinode: bool
    backend_options: BackendOptionsList | None


class AppSpec(Spec):
    """A port that the client forwards when it attaches."""

    app_name: str
    port: int
    map_to_port: int | None


class JobSpec(Spec):
    job_name: str
    replica_num: int = 0
    job_num: int
    jobs_per_replica: int
    requirements: Requirements
    retry: RetryRule | None
    max_duration: int | None
    stop_duration: int | None
    utilization_policy: UtilizationPolicy | None
    needs_container: bool
    image_name: str  # Where it does run in a container.
    image_set_up: list[str]  # Commands that come first in a container.
    registry_auth: RegistryAuth | None
    user: UnixUser | None
    privileged: bool
    volumes: list[Mount]
    commands: list[str]  # The program and its arguments.
    env: dict[str, str]  # As written: secrets are filled in only on the way to the host.
    working_dir: str | None
    app_specs: list[AppSpec]
    repo_data: RepoData | None = None  # None: there is nothing to clone or unpack.
    repo_code_hash: str | None = None
    repo_dir: str = DEFAULT_REPO_DIR
    repo_exists_action: ExistingRepoAction | None = None  # None: the configuration has no `repos`.
    single_branch: bool = True
    file_archives: list[FileArchiveMapping] = []
    replica_group: str = DEFAULT_GROUP_NAME
    service_port: int | None = None
    probes: list[ProbeSpec] = []
    starts_late: bool = False  # Once the other kind of node runs: by `startup_order`.

    @property
    def time_limit(self) -> timedelta | None:
        """For how long it can keep its blocks once it has started."""
        if self.max_duration is None or self.stop_duration is None:
            return None
        return timedelta(seconds=self.max_duration + self.stop_duration)

    @property
    def container_commands(self) -> list[str]:
        if not self.image_set_up:
            return self.commands
        *shell, script = self.commands
        return [*shell, f"{shell_script(self.image_set_up)}\n{_STOP_ON_FAILURE}\n{script}"]


def build_job_specs(spec: RunSpec, replica_num: int = 0) -> list[JobSpec]:
    """One for each node. A service must have been narrowed to one of its groups."""
    service = spec.configuration if isinstance(spec.configuration, ServiceConfiguration) else None
    task, profile = as_task(spec), spec.merged_profile
    name = spec.run_name or UNNAMED
    has_repo = isinstance(spec.repo_data, RemoteRepoData) or spec.repo_code_hash is not None
    master = JobSpec(
        job_name=name,
        replica_num=replica_num,
        job_num=0,
        jobs_per_replica=task.node_count,
        requirements=Requirements(
            resources=task.resources,
            max_price=profile.max_price,
            spot=profile.offer_filter.spot,
            reservation=profile.reservation,
            multinode=task.node_count > 1,
            backend_options=profile.backend_options,
        ),
        retry=RetryRule.of(profile.retry),
        max_duration=_seconds(profile.max_duration, default=None),
        stop_duration=_seconds(profile.stop_duration, default=DEFAULT_STOP_SECONDS),
        utilization_policy=profile.utilization_policy,
        needs_container=bool(_container_fields(task)),
        image_name=_image(task),
        image_set_up=_image_set_up(task),
        registry_auth=task.registry_auth,
        user=UnixUser.parse(task.user) if task.user else None,
        privileged=task.privileged or bool(task.docker),
        volumes=task.volumes,
        commands=_argv(task),
        env={name: value for name, value in task.env.items() if isinstance(value, str)},
        working_dir=task.working_dir,
        app_specs=[
            AppSpec(app_name=f"app_{index}", port=port.container_port, map_to_port=port.local_port)
            for index, port in enumerate(task.ports)
        ],
        repo_data=spec.repo_data if has_repo else None,
        repo_code_hash=spec.repo_code_hash,
        repo_dir=task.repos[0].path if task.repos else spec.repo_dir or DEFAULT_REPO_DIR,
        repo_exists_action=task.repos[0].if_exists if task.repos else None,
        single_branch=task.single_branch is not False,
        file_archives=spec.file_archives,
        service_port=service.port.container_port if service else None,
        probes=resolve_probes(service) if service else [],
    )
    return [
        master.model_copy(
            update={
                "job_num": num,
                "job_name": f"{name}-{num}-{replica_num}",
                "starts_late": _starts_late(num, profile),
                "volumes": _node_mounts(task.volumes, num),
            }
        )
        for num in range(task.node_count)
    ]


def build_demand(spec: RunSpec) -> Demand:
    task, profile = as_task(spec), spec.merged_profile
    port = spec.configuration.port if isinstance(spec.configuration, ServiceConfiguration) else None
    return Demand(
        port=port.container_port if port else None,
        takes_any_port=port is not None and PORT_VARIABLE in f"{task.commands} {task.env} {task.entrypoint}",
        resources=task.resources,
        nodes=task.node_count,
        container_fields=_container_fields(task),
        needs=_needed_features(task),
        runs_own_command=not task.commands and task.entrypoint is None,
        volumes=[mount.names for mount in task.volumes if isinstance(mount, VolumeMount)],
        fleets=profile.fleets,
        instances=profile.instances,
        creation_policy=profile.creation_policy,
        **dict(profile.offer_filter),
    )


def as_task(spec: RunSpec) -> TaskConfiguration:
    """A dev environment is a task that gets ready, and then waits. A replica is one that listens."""
    configuration = spec.configuration
    if isinstance(configuration, TaskConfiguration):
        return configuration
    fields = {name: getattr(configuration, name) for name in BaseRunConfiguration.model_fields}
    if isinstance(configuration, DevEnvironmentConfiguration):
        fields.update(setup=[], single_branch=bool(configuration.single_branch))
        fields.update(commands=dev_commands(configuration), ports=configuration.ports)
    else:
        fields.update(commands=configuration.commands)
    fields.update(type="task")
    return TaskConfiguration.model_construct(**fields)


def shell_script(commands: Sequence[str]) -> str:
    """Runs them in order and stops at the first failure. Under `eval`, each may end in `&` or a comment."""
    return f"\n{_STOP_ON_FAILURE}\n".join(f"eval {shlex.quote(command)}" for command in commands)


def _container_fields(task: TaskConfiguration) -> list[str]:
    fields = [field for field in ("image", "docker", "privileged", "user") if task.uses(field)]
    needs_mount = any(isinstance(mount, VolumeMount) or not mount.optional for mount in task.volumes)
    return [*fields, "volumes"] if needs_mount else fields


def _needed_features(task: TaskConfiguration) -> list[Feature]:
    named = [mount for mount in task.volumes if isinstance(mount, VolumeMount)]
    on_instance = [mount for mount in task.volumes if isinstance(mount, InstanceMount)]
    is_needed = {
        Feature.PRIVILEGED: task.privileged or task.docker,
        Feature.INSTANCE_VOLUMES: not all(mount.optional for mount in on_instance),
        Feature.VOLUMES: named,
        Feature.SEVERAL_VOLUMES: len(named) > 1,
        Feature.MANY_VOLUMES: len(named) > FEW_VOLUMES,
        Feature.VOLUMES_BY_NODE: task.node_count > 1 and _node_mounts(named, 0) != _node_mounts(named, 1),
        Feature.REGISTRY_AUTH: task.registry_auth,
        Feature.NODES: task.node_count > 1,
    }
    return [feature for feature, value in is_needed.items() if value]


def _image(task: TaskConfiguration) -> str:
    own = (
        settings.DOCKER_IMAGE if task.docker else settings.NVCC_IMAGE if task.nvcc else settings.DEFAULT_IMAGE
    )
    return task.image or str(own)


def _image_set_up(task: TaskConfiguration) -> list[str]:
    if not task.commands or task.entrypoint is not None:
        return []
    # A container's input is its terminal, where a prompt would wait for ever.
    return ["exec </dev/null", *([] if task.image else _own_image_set_up(task))]


def _own_image_set_up(task: TaskConfiguration) -> list[str]:
    if task.docker:
        return ["start-dockerd"]
    by_uv = f"uv venv --quiet --seed {VENV}" + (f" --python {task.python}" if task.python else "")
    without_uv = f"python{task.python} -m venv {VENV}" if task.python else "true"
    return [
        f"if command -v uv >/dev/null; then {by_uv}; else {without_uv}; fi",
        ACTIVATE_VENV,
    ]


def _argv(task: TaskConfiguration) -> list[str]:
    # The client fills in the arguments after `--`. A run that came another way has none.
    commands = [fill(command, {"run.args": ""}) for command in task.commands]
    if task.entrypoint is not None:
        try:
            return shlex.split(task.entrypoint) + commands
        except ValueError as error:
            raise Refused(f"`entrypoint` cannot be split into words: {str(error).lower()}.") from None
    shell = task.shell or ("sh" if task.image else "bash")
    return (
        [shell if shell.startswith("/") else f"/bin/{shell}", "-c", shell_script(commands)]
        if commands
        else []
    )


def _starts_late(job_num: int, profile: Profile) -> bool:
    return profile.startup_order is (StartupOrder.MASTER_FIRST if job_num else StartupOrder.WORKERS_FIRST)


def _node_mounts(mounts: Sequence[Mount], job_num: int) -> list[Mount]:
    return [
        mount.model_copy(update={"name": [volume_name(name, job_num) for name in mount.names]})
        if isinstance(mount, VolumeMount)
        else mount
        for mount in mounts
    ]


def _seconds(duration: int | str | None, *, default: int | None) -> int | None:
    if duration is None:
        return default
    return duration if isinstance(duration, int) else None
