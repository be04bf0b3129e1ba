"""Adding and removing hosts of an SSH fleet without its file. The stored spec follows, for the next diff."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from dstackd.core.access import projects_of
from dstackd.core.changes import atomic_changes
from dstackd.core.errors import AlreadyExists, Forbidden, Refused
from dstackd.core.models import Project, ProjectRole, User
from fleets.actions import apply_fleet, delete_instances
from fleets.lookups import find_named
from fleets.models import Fleet, FleetKind
from fleets.models.machines import FleetQuerySet
from fleets.specs.fleet import FleetSpec
from fleets.specs.sizes import MAX_NODES
from fleets.specs.ssh import SshConfig, SshHost
from fleets.ssh.hosts import Route, address_of
from fleets.ssh.keys import is_same_key, read_ssh_key


def add_hosts(project: Project, fleet_name: str, hosts: Sequence[SshHost | str], *, actor: User) -> Fleet:
    """Apply the fleet again with more entries in `hosts`. What one leaves out comes from `ssh_config`."""
    seen = _find_ssh_fleet(project.fleets.all(), project, fleet_name)
    instances = {row.address: row for row in seen.instances.in_service()}
    if len(instances) + len(hosts) > MAX_NODES:
        raise Refused(
            f"Fleet '{seen}' would have more than {MAX_NODES:,} hosts. Put the rest in another fleet."
        )
    ssh = _ssh_config(seen)
    fields = _listing_only(seen, instances)
    config = fields["configuration"]["ssh_config"]
    _restore_keys(config, ssh, {address: row.route for address, row in instances.items()})
    for host in hosts:
        if (address := address_of(ssh, host)) in instances:
            raise AlreadyExists(f"Host {address} is in fleet '{seen}' already.")
        if isinstance(host, str) or host.ssh_key is None or host.ssh_key.private is None:
            _check_may_borrow_key(project, address, actor)
        config["hosts"].append(_as_listed(host, config))

    def is_unchanged(fleet: Fleet) -> bool:
        addresses = set(fleet.instances.in_service().values_list("address", flat=True))
        return (fleet.id, fleet.spec, addresses) == (seen.id, seen.spec, set(instances))

    return apply_fleet(
        project,
        FleetSpec.model_validate(fields),
        was_planned=is_unchanged,
        edited=["ssh_config"],
        actor=actor,
    )


def remove_hosts(project: Project, fleet_name: str, numbers: Collection[int], *, actor: User) -> Fleet:
    """By their instances' numbers, all of them or none. The fleet stays, even with no host."""
    with atomic_changes(actor) as changes:
        fleet = _find_ssh_fleet(project.fleets.locked(), project, fleet_name)
        delete_instances(project, fleet_name, numbers, actor=actor)
        staying = set(fleet.instances.in_service().values_list("address", flat=True))
        if (spec := _listing_only(fleet, staying)) != fleet.spec:
            changes.update(fleet, spec=spec)
            changes.record("Fleet updated", fleet)
        return fleet


def _find_ssh_fleet(fleets: FleetQuerySet, project: Project, name: str) -> Fleet:
    (fleet,) = find_named(fleets.listed().existing(), project, [name])
    if fleet.kind != FleetKind.SSH:
        raise Refused(f"Fleet '{fleet}' has no `ssh_config`, so it has no hosts to add or remove.")
    return fleet


def _ssh_config(fleet: Fleet) -> SshConfig:
    return SshConfig.model_validate(fleet.spec["configuration"]["ssh_config"])


def _listing_only(fleet: Fleet, addresses: Collection[str]) -> dict[str, Any]:
    """A copy of the stored spec, with only these hosts."""
    fields, ssh = FleetSpec.model_validate(fleet.spec).model_dump(mode="json"), _ssh_config(fleet)
    config = fields["configuration"]["ssh_config"]
    entries = zip(config["hosts"], ssh.hosts, strict=True)
    config["hosts"] = [entry for entry, host in entries if address_of(ssh, host) in addresses]
    return fields


def _restore_keys(config: dict[str, Any], ssh: SshConfig, routes: Mapping[str, Route]) -> None:
    """The stored spec has only the public halves. The private ones are with the instances that use them."""
    addresses = [address for host in ssh.hosts if (address := address_of(ssh, host)) in routes]
    for entry, address in zip(config["hosts"], addresses, strict=True):
        own, route = entry if isinstance(entry, dict) else {}, routes[address]
        (own.get("ssh_key") or config["ssh_key"])["private"] = route.host.key.openssh
        if route.jump is not None:
            (own.get("proxy_jump") or config["proxy_jump"])["ssh_key"]["private"] = route.jump.key.openssh


def _check_may_borrow_key(project: Project, address: str, actor: User) -> None:
    """The fleet's key may be somebody's own, and open machines that were never meant for the project."""
    if not projects_of(actor, ProjectRole.ADMIN).filter(id=project.id).exists():
        raise Forbidden(
            f"Give a private key for host {address}. "
            f"Using the fleet's own takes the role 'admin' in project '{project}'."
        )


def _as_listed(host: SshHost | str, config: dict[str, Any]) -> dict[str, Any] | str:
    """As a file would have it: without what `ssh_config` says already, and as a bare name if that is all."""
    if isinstance(host, str):
        return host
    entry = host.model_dump(mode="json", exclude_none=True)
    for field in ("user", "port"):
        if field in entry and entry[field] == config[field]:
            del entry[field]
    private, usual = host.ssh_key and host.ssh_key.private, config["ssh_key"]
    # Only the private half proves it to be the fleet's: the public one is there for every member to copy.
    is_usual = private and usual and is_same_key(read_ssh_key(private).public, usual["public"])
    if is_usual and host.identity_file is None:
        usual["private"] = entry.pop("ssh_key")["private"]
    return host.hostname if entry.keys() == {"hostname"} else entry
