"""What plan and apply both do first: refuse what cannot run, and fill in the server's defaults."""

from collections.abc import Callable, Iterator, Mapping

from django.conf import settings
from django.utils import timezone

from backends.asking import ask_backends
from backends.market import Wish
from backends.resources import DEFAULT_GPU
from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from dstackd.core.names import RESOURCE_NAME
from dstackd.core.policies.rulings import under_policies
from dstackd.core.specs.env import Env, EnvSentinel
from fleets.capacity import load_capacity
from fleets.cloud.admission import admit_provisioning
from fleets.specs.mounts import VolumeMount
from fleets.volumes.claims import load_volumes
from runs.ceilings import check_ceilings
from runs.code import EMPTY_HASHES, check_code
from runs.containers import registry_login
from runs.decisions.candidates import wishes_of
from runs.dependencies import check_dependencies
from runs.interpolation import MAX_VALUE_BYTES, as_env_templates, references
from runs.job_specs import JobSpec, as_task, build_demand, build_job_specs
from runs.models import DEFAULT_REPO_NAME
from runs.services.deployments import check_service
from runs.services.groups import parts_of
from runs.specs.code import VirtualRepoData
from runs.specs.extras import PREEMPTIBLE, cloud_tags, read_extras
from runs.specs.run import RunSpec
from runs.specs.service import ServiceConfiguration
from runs.specs.task import TaskConfiguration
from runs.workloads import load_secrets


def admit(spec: RunSpec, project: Project, user: User) -> RunSpec:
    """Return the effective spec. It asks the policies and the providers: hold no transaction."""
    with under_policies("run", spec, project, user) as ruled:
        admitted = admit_as_given(ruled, project, user)
        check_ceilings(admitted, project, user)
        return admitted


def admit_as_given(spec: RunSpec, project: Project, user: User) -> RunSpec:
    """Without the policies and the quotas. Admitting the result again changes nothing."""
    if spec.run_name is not None:
        RESOURCE_NAME.check("run", spec.run_name)
    check_code(spec, project)
    spec = with_defaults(spec, user)
    if isinstance(spec.configuration, ServiceConfiguration):
        check_service(spec, project)
    for part in parts_of(spec):
        _check_jobs(part, project)
    schedule = spec.merged_profile.schedule
    if schedule is not None and schedule.next_after(timezone.now()) is None:
        raise Refused("`schedule` names a date that never comes.")
    check_dependencies(spec, project)
    ask_backends(project, lambda: _wishes(spec, project), spec.merged_profile.reservation)
    return spec


def _wishes(spec: RunSpec, project: Project) -> list[Wish]:
    fleets = load_capacity(project.id)
    return [wish for part in parts_of(spec) for wish in wishes_of(build_demand(part), fleets)]


def _check_jobs(spec: RunSpec, project: Project) -> None:
    task = as_task(spec)
    if unsupported := next(_unsupported_fields(spec, task), None):
        raise Refused(f"{unsupported} is not supported by this server. Remove it.")
    _check_paths(task)
    job = build_job_specs(spec)[0]
    _check_commands(task, job)
    check_env(task.env, job, lambda texts: load_secrets(project.id, texts))
    _check_utilization_policy(job)
    _check_volumes(spec, project)
    _check_preemptible(spec, job)
    profile = spec.merged_profile
    admit_provisioning(profile.model_copy(update={"tags": cloud_tags(profile.tags)}), project)


def _check_preemptible(spec: RunSpec, job: JobSpec) -> None:
    if read_extras(spec.merged_profile.tags).is_preemptible:
        if isinstance(spec.configuration, ServiceConfiguration):
            raise Refused(f"A service cannot have the tag `{PREEMPTIBLE}`: it would drop requests.")
        if job.stop_duration is None:
            raise Refused(f"A run with the tag `{PREEMPTIBLE}` needs a `stop_duration` that is not `off`.")


def with_defaults(spec: RunSpec, user: User) -> RunSpec:
    """Client versions spell the defaults differently. Here they become one, so a file is the same file."""
    configuration = spec.configuration
    resources = configuration.resources.model_copy(update={"gpu": configuration.resources.gpu or DEFAULT_GPU})
    defaults: dict[str, object] = {"priority": configuration.priority or 0, "resources": resources}
    if isinstance(configuration, TaskConfiguration):
        defaults["nodes"] = configuration.node_count
    has_code = spec.repo_code_hash not in EMPTY_HASHES
    return spec.model_copy(
        update={
            "configuration": configuration.model_copy(update=defaults),
            "repo_id": spec.repo_id or DEFAULT_REPO_NAME,
            "repo_data": spec.repo_data or VirtualRepoData(),
            "repo_code_hash": spec.repo_code_hash if has_code else None,
            "ssh_key_pub": spec.ssh_key_pub or user.ssh_public_key,
        }
    )


def _unsupported_fields(spec: RunSpec, task: TaskConfiguration) -> Iterator[str]:
    yield from (f"`{field}`" for field in ("groups", "dstack", "setup") if task.uses(field))
    if spec.working_dir:
        yield "`working_dir`"
    if task.home_dir != "/root":
        yield "`home_dir`"


def _check_paths(task: TaskConfiguration) -> None:
    if task.working_dir is not None and task.working_dir.partition("/")[0] not in ("", "~"):
        raise Refused("`working_dir` must start with `/` or `~/`.")
    paths = [mount.path for mount in task.volumes]
    for path in paths:
        if path == "/" or paths.count(path) > 1:
            raise Refused(f"`volumes` cannot mount anything at '{path}': it is the root, or is listed twice.")


def _check_volumes(spec: RunSpec, project: Project) -> None:
    if any(isinstance(mount, VolumeMount) for mount in spec.configuration.volumes):
        mounts = build_demand(spec).mounts
        if why := mounts.why_impossible(load_volumes(project.id, mounts.names)):
            raise Refused(f"{why}.")


def _check_commands(task: TaskConfiguration, job: JobSpec) -> None:
    for reference in (name for command in task.commands for name in references(command)):
        if reference.startswith("secrets."):
            raise Refused(
                f"`commands` cannot use `{reference}`, since anyone on the host could read it there. "
                "Give it to a variable in `env`, and use the variable."
            )
    argv = job.container_commands
    if not argv and task.entrypoint is not None:
        raise Refused("`entrypoint` is empty, so there is nothing to run.")
    if sum(len(argument.encode()) for argument in argv) > MAX_VALUE_BYTES:
        raise Refused(
            f"`commands` are over the limit of {MAX_VALUE_BYTES // 1024} KiB. Put them in a script."
        )


def check_env(env: Env, job: JobSpec, secrets_in: Callable[[list[str]], Mapping[str, str]]) -> None:
    """All that depends on `env` belongs here: a parameter sweep repeats nothing else for each of its runs."""
    auth = job.registry_auth
    secrets = secrets_in([*job.env.values(), *((auth.username, auth.password) if auth else ())])
    for name, value in env.items():
        if isinstance(value, EnvSentinel):
            raise Refused(f"`env` has no value for {name}. Write `{name}=value`, or set it where you apply.")
    # As a trial: these refuse a missing secret, and a result that is too long.
    as_env_templates(job.env, secrets)
    registry_login(job, secrets)


def _check_utilization_policy(job: JobSpec) -> None:
    kept = int(settings.METRICS_WINDOW.total_seconds())
    if job.utilization_policy is not None and job.utilization_policy.time_window > kept:
        raise Refused(f"`utilization_policy.time_window` cannot be longer than metrics are kept: {kept} s.")
