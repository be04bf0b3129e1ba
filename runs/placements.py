"""Where a job runs, in the client's terms. It is kept with the job, since instances change and go."""

from typing import Any

from backends.matching import MIB_PER_GB
from backends.wire import present_instance_type, present_offer
from fleets.agent.protocol import Workload
from runs.decisions.seats import Seat


def describe_placement(seat: Seat, workload: Workload | None) -> dict[str, Any]:
    """Without a workload, the instance is still starting."""
    host, offer = seat.host, seat.host.offer_of(seat.blocks)
    provisioning = {
        "backend": offer.backend,
        "instance_type": present_instance_type(offer),
        "instance_id": str(host.id),
        "hostname": host.hostname,
        "internal_ip": host.internal_address,
        "region": offer.region,
        "availability_zone": offer.availability_zone,
        "price": offer.price,
        "username": "root",
        "ssh_port": 22,
        "dockerized": False,
    }
    if workload is None:
        return {"job_provisioning_data": provisioning, "job_runtime_data": None}
    runtime = {
        "network_mode": workload["container"]["network"] if workload["container"] else "host",
        "cpu": offer.hardware.cpus,
        "gpu": len(offer.hardware.gpus),
        "memory": offer.hardware.memory_mib / MIB_PER_GB,
        "offer": present_offer(
            offer, availability="busy", blocks=len(seat.blocks), total_blocks=host.total_blocks
        ),
    }
    return {"job_provisioning_data": provisioning, "job_runtime_data": runtime}


def resources_of(placement: Any) -> Any:
    """The job's share of its host: `cpus`, `memory_mib` and `gpus`."""
    return placement["job_provisioning_data"]["instance_type"]["resources"]


def with_ports(placement: Any, ports: dict[str, int]) -> Any:
    return placement | {"job_runtime_data": placement["job_runtime_data"] | {"ports": ports}}


def with_price(placement: Any, price: float) -> Any:
    provisioning, runtime = placement["job_provisioning_data"], placement["job_runtime_data"]
    return {
        "job_provisioning_data": provisioning | {"price": price},
        "job_runtime_data": runtime | {"offer": runtime["offer"] | {"price": price}},
    }
