"""From an order to the request that launches its machine."""

import json
import math
from collections.abc import Mapping

from backends.boot import boot_script
from backends.errors import Fatal
from backends.matching import MIB_PER_GB
from backends.nebius.names import boot_disk_name, machine_name
from backends.nebius.spot_prices import policy_for
from backends.nebius.tenant import Tenant
from backends.protocol import Json, Order, Ticket

IMAGE_FAMILY = "ubuntu24.04-cuda13.0"  # For machines without GPUs too, as it comes with Docker.
USER = "ubuntu"


def host_ticket(tenant: Tenant, order: Order) -> Ticket:
    region, name = order.offer.region, machine_name(order.name, order.token)
    labels, project_id = tenant.labels(order.token, order.tags), tenant.project_in(region)
    platform, _, preset = order.offer.instance_type.partition(" ")
    # The public address is not `static`, so it goes as soon as the machine stops.
    interface = {
        "name": "eth0",
        "subnet_id": tenant.subnet_in(region),
        "ip_address": {},
        "public_ip_address": {},
    }
    spec: Json = {
        "resources": {"platform": platform, "preset": preset},
        "boot_disk": _boot_disk(name, math.ceil(order.offer.hardware.disk_mib / MIB_PER_GB), labels),
        "network_interfaces": [interface],
        "cloud_init_user_data": _user_data(boot_script(USER, order.public_key)),
        "recovery_policy": "FAIL",  # The default would restart, and bill, a machine that powers off.
    }
    if order.placement_group:
        spec["gpu_cluster"] = {"id": _cluster_id(tenant, project_id, order.placement_group)}
    if order.offer.spot:
        spec["preemptible"] = {"on_preemption": "STOP"}
        if cap := order.details.get("price_cap"):
            spec["spot_pricing_policy"] = {"id": policy_for(tenant, project_id, platform, cap)}
        else:
            spec["follows_spot_price"] = {}
    metadata = {"parent_id": project_id, "name": name, "labels": labels}
    return Ticket(order.token, region, None, USER, {"metadata": metadata, "spec": spec})


def _boot_disk(machine: str, size_gb: int, labels: Mapping[str, str]) -> Json:
    """A managed one is made and deleted with its machine."""
    spec = {
        "type": "NETWORK_SSD",
        "size_gibibytes": size_gb,
        "source_image_family": {"image_family": IMAGE_FAMILY},
    }
    return {
        "attach_mode": "READ_WRITE",
        "managed_disk": {"name": boot_disk_name(machine), "labels": labels, "spec": spec},
    }


def _user_data(script: str) -> str:
    return f"#cloud-config\nruncmd: {json.dumps([['/bin/sh', '-c', script]])}\n"


def _cluster_id(tenant: Tenant, project_id: str, name: str) -> str:
    if (cluster := tenant.api.named("GpuCluster", project_id, name)) is None:
        raise Fatal(f"The GPU cluster {name} has been deleted from the project {project_id}.")
    return str(cluster.metadata.id)
