"""Fleets and instances as the client reads them."""

from dataclasses import replace

from backends.types import BackendType
from backends.wire import present_instance_type
from dstackd.core.api.wire import ClientVersion, Json
from dstackd.core.concealing import conceal
from dstackd.core.text import without_markup
from fleets.api.replies import FleetReply, InstanceReply
from fleets.decisions.blocks import Layout
from fleets.models import Fleet, Instance
from fleets.specs.fleet import FleetSpec
from fleets.specs.ssh import SshConfig
from fleets.ssh.hosts import address_of
from fleets.statuses import Health, InstanceStatus


def present_fleet(fleet: Fleet, version: ClientVersion) -> FleetReply:
    """Its instances must be prefetched, with their claims."""
    return {
        "id": fleet.id,
        "name": fleet.name,
        "project_name": fleet.project.name,
        "spec": present_spec(current_spec(fleet), version),
        "created_at": fleet.created_at,
        "status": fleet.status,
        "status_message": fleet.status_message or None,
        "instances": [present_instance(instance) for instance in fleet.instances.all()],
    }


def present_imported_fleet(fleet: Fleet, version: ClientVersion) -> FleetReply:
    """Without the values of its `env`, and without how the server signs in to its hosts."""
    reply = present_fleet(fleet, version)
    spec = conceal(reply["spec"])
    hosts = [
        host if isinstance(host, str) else host["hostname"]
        for host in spec["configuration"]["ssh_config"]["hosts"]
    ]
    spec["configuration"]["ssh_config"] = SshConfig(hosts=hosts).model_dump(mode="json")
    return {**reply, "spec": spec | {"configuration_path": None}}


def current_spec(fleet: Fleet) -> FleetSpec:
    """Without the hosts that have left since it was applied, so that applying the file again adds them."""
    spec = FleetSpec.model_validate(fleet.spec)
    if (ssh := spec.configuration.ssh_config) is None:
        return spec
    present = {row.address for row in fleet.instances.all() if not row.termination_reason}
    ssh = ssh.model_copy(update={"hosts": [host for host in ssh.hosts if address_of(ssh, host) in present]})
    return spec.model_copy(
        update={"configuration": spec.configuration.model_copy(update={"ssh_config": ssh})}
    )


def present_spec(spec: FleetSpec, version: ClientVersion) -> Json:
    fields = spec.model_dump(mode="json")
    if version is not None and version < (0, 21, 0):  # They have no null for a host's blocks, nor references.
        for host in (fields["configuration"]["ssh_config"] or {}).get("hosts", ()):
            if isinstance(host, dict) and host["blocks"] is None:
                del host["blocks"]
        fields["profile"]["fleets"] = [str(fleet) for fleet in spec.profile.fleets or ()] or None
    return fields


def present_instance(instance: Instance) -> InstanceReply:
    offer = instance.offer  # While it is pending, the one that it is trying.
    error = f"{instance.cordon_notice} {_error(instance)}".strip()
    gpus = offer.hardware.gpus if offer else ()
    if offer is not None and instance.total_blocks:
        layout = Layout(offer.hardware, instance.total_blocks)
        offer = replace(offer, hardware=layout.share(layout.all_blocks))
    return {
        "id": instance.id,
        "project_name": instance.project.name,
        "name": instance.name,
        "fleet_id": instance.fleet_id,
        "fleet_name": instance.fleet.name,
        "instance_num": instance.number,
        "hostname": instance.hostname or None,
        "status": instance.status,
        "unreachable": instance.unreachable,
        "health_status": instance.health,
        "termination_reason": instance.termination_reason or None,
        "termination_reason_message": instance.status_message or None,
        "created": instance.created_at,
        "finished_at": instance.finished_at,
        "backend": offer.backend if offer else _backend_without_offer(instance),
        "instance_type": present_instance_type(offer) if offer else None,
        # The only free text that `dstack fleet` prints of an instance, so that is where its error goes.
        "region": without_markup(error) if error else offer.region if offer else None,
        # It would be printed in place of the error.
        "availability_zone": offer.availability_zone if offer and not error else None,
        "price": offer.price if offer else None,
        "gpu_driver": {"vendor": gpus[0].vendor, "version": without_markup(instance.gpu_driver)}
        if gpus and instance.told_at
        else None,
        "total_blocks": instance.total_blocks,
        "busy_blocks": len(instance.claims.all()),
    }


def _backend_without_offer(instance: Instance) -> BackendType | None:
    if not instance.is_cloud:
        return BackendType.REMOTE
    return BackendType.DSTACK if instance.status_message else None  # Without a backend, no region is printed.


def _error(instance: Instance) -> str:
    if instance.status == InstanceStatus.PROVISIONING:  # No machine answers while it boots.
        return ""
    is_brief_outage = instance.offer_data and instance.silent_for is not None and not instance.unreachable
    if instance.status_message and not is_brief_outage:
        return instance.status_message
    return " ".join(instance.problems[:3]) if instance.health == Health.FAILURE else ""
