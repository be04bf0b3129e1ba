"""What a fleet's plan and apply both do first: refuse what cannot work, and take the keys out of the spec."""

from dataclasses import dataclass
from typing import Any

from backends.asking import ask_backends
from backends.resources import DEFAULT_RESOURCES
from dstackd.core.errors import Refused
from dstackd.core.models import Project
from dstackd.core.names import RESOURCE_NAME
from dstackd.core.specs.env import EnvSentinel
from fleets.cloud.admission import admit_provisioning
from fleets.decisions.requisitions import Terms
from fleets.local import LOCAL_FLEET_NAME
from fleets.models import FleetKind, Instance
from fleets.specs.fleet import FleetConfiguration, FleetSpec
from fleets.specs.profile import ProvisioningParams
from fleets.ssh.hosts import MAX_BLOCKS, ListedHost, listed_hosts

MAX_ENV_BYTES = 64 * 1024


@dataclass(frozen=True)
class AdmittedFleet:
    spec: FleetSpec  # Without private keys: it is stored and shown.
    kind: FleetKind
    hosts: list[ListedHost]


def admit_fleet(spec: FleetSpec, project: Project) -> AdmittedFleet:
    configuration = spec.configuration
    if configuration.name is not None:
        RESOURCE_NAME.check("fleet", configuration.name)
    if configuration.name == LOCAL_FLEET_NAME:
        raise Refused(f"The name '{LOCAL_FLEET_NAME}' is kept for the server's own machines. Use another.")
    _check_env(configuration.env)
    if configuration.ssh_config is None:
        _check_cloud_fleet(spec, project)
        return AdmittedFleet(spec.model_copy(update={"autocreated": False}), FleetKind.CLOUD, [])
    _refuse_cloud_fields(configuration)
    hosts = listed_hosts(configuration, configuration.ssh_config)
    _check_hosts_are_free(hosts, project, configuration.name)
    fields = spec.model_dump(mode="json")
    _drop_private_keys(fields["configuration"]["ssh_config"])
    return AdmittedFleet(FleetSpec.model_validate(fields), FleetKind.SSH, hosts)


def _check_cloud_fleet(spec: FleetSpec, project: Project) -> None:
    configuration, profile = spec.configuration, spec.merged_profile
    if configuration.nodes is None:
        raise Refused("A fleet needs `nodes`, such as `0..4`, or your own hosts under `ssh_config`.")
    if isinstance(configuration.blocks, int) and configuration.blocks > MAX_BLOCKS:
        raise Refused(f"An instance cannot have {configuration.blocks} `blocks`. The limit is {MAX_BLOCKS}.")
    admit_provisioning(profile, project)
    ask_backends(project, lambda: [Terms.of(spec).preview(near=None)], profile.reservation)


def _refuse_cloud_fields(configuration: FleetConfiguration) -> None:
    names = ("nodes", *ProvisioningParams.model_fields)
    given = [name for name in names if getattr(configuration, name) is not None]
    # Older clients always send `resources`, with its defaults.
    defaults = (None, DEFAULT_RESOURCES, DEFAULT_RESOURCES.model_copy(update={"gpu": None}))
    if configuration.resources not in defaults:
        given.append("resources")
    if given:
        raise Refused(f"`{given[0]}` is for cloud fleets, and cannot be used with `ssh_config`. Remove it.")


def _check_env(env: dict[str, str | EnvSentinel]) -> None:
    for name, value in env.items():
        if isinstance(value, EnvSentinel):
            raise Refused(f"`env` has no value for {name}. Write `{name}=value`, or set it where you apply.")
    if len(str(env).encode()) > MAX_ENV_BYTES:
        raise Refused(f"A fleet's `env` is limited to {MAX_ENV_BYTES // 1024} KiB.")


def _check_hosts_are_free(hosts: list[ListedHost], project: Project, fleet_name: str | None) -> None:
    taken = Instance.objects.in_service().filter(address__in=[host.address for host in hosts])
    for instance in taken.exclude(project=project, fleet__name=fleet_name or "").select_related("fleet"):
        owner = (
            f"fleet '{instance.fleet}'" if instance.project_id == project.id else "a fleet of another project"
        )
        raise Refused(f"Host {instance.address} is already in {owner}. A host can be in only one fleet.")


def _drop_private_keys(fields: Any) -> None:
    """The public halves stay, so that the client sees a new key as a change."""
    if isinstance(fields, dict) and "private" in fields:
        fields["private"] = None
    for inner in fields.values() if isinstance(fields, dict) else fields if isinstance(fields, list) else ():
        _drop_private_keys(inner)
