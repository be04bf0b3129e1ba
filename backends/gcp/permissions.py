"""What the backend must be allowed to do in its project."""

from backends.gcp.config import GcpConfig

_ALWAYS = {
    "disks": "create delete get list setLabels use",
    "instances": "attachDisk create delete detachDisk get list setLabels setMetadata setTags",
    "projects": "get",
    "regionOperations": "get",
    "regions": "list",
    "reservations": "list",
    "resourcePolicies": "create delete get use",
    "zoneOperations": "get list",
}


def needed_permissions(config: GcpConfig) -> list[str]:
    """Without those that are granted elsewhere: on a shared VPC, an image or the machines' account."""
    needed = [f"{kind}.{verb}" for kind, verbs in _ALWAYS.items() for verb in verbs.split()]
    if config.vpc_project_id is None:
        needed += ["firewalls.create", "firewalls.get", "globalOperations.get", "networks.updatePolicy"]
        needed += ["subnetworks.list", "subnetworks.use"]
        if config.has_public_ips:
            needed.append("subnetworks.useExternalIp")
        if config.needs_nat:
            needed.append("routers.list")
    if config.vm_service_account:
        needed.append("instances.setServiceAccount")
    if (own := config.os_images) and any(it and it.owner == "self" for it in (own.cpu, own.nvidia)):
        needed += ["images.get", "images.getFromFamily", "images.useReadOnly"]
    return sorted(f"compute.{permission}" for permission in needed)
