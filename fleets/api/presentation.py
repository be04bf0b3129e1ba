"""Fleets and instances as the client reads them."""

from dataclasses import replace

from backends.wire import present_instance_type
from dstackd.core.api.wire import Json
from fleets.decisions.blocks import Layout
from fleets.models import Fleet, Instance


def present_fleet(fleet: Fleet) -> Json:
    """Its instances must be prefetched, with their claims."""
    return {
        "id": fleet.id,
        "name": fleet.name,
        "project_name": fleet.project.name,
        "spec": fleet.spec,
        "created_at": fleet.created_at,
        "status": fleet.status,
        "status_message": None,
        "instances": [present_instance(instance) for instance in fleet.instances.all()],
    }


def present_instance(instance: Instance) -> Json:
    offer = instance.offer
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
        "hostname": instance.hostname,
        "status": instance.status,
        "unreachable": instance.unreachable,
        "health_status": "healthy",
        "termination_reason": instance.termination_reason or None,
        "termination_reason_message": instance.status_message or None,
        "created": instance.created_at,
        "finished_at": instance.finished_at,
        "backend": offer and offer.backend,
        "instance_type": offer and present_instance_type(offer),
        "region": offer and offer.region,
        "availability_zone": offer and offer.availability_zone,
        "price": offer and offer.price,
        "total_blocks": instance.total_blocks,
        "busy_blocks": len(instance.claims.all()),
    }
