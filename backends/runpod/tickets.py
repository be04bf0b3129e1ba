"""The requests that make a pod or a cluster."""

from backends.boot import CONTAINER_USER, container_script
from backends.errors import Fatal, NoCapacity
from backends.matching import MIB_PER_GB
from backends.offers import FEW_VOLUMES, Offer
from backends.protocol import Json, Order, Ticket
from backends.runpod import logins
from backends.runpod.api import RunpodApi
from backends.runpod.config import ANY_COUNTRY, is_community
from backends.runpod.listings import flavour_of
from backends.runpod.stock import LEAST_CUDA_VERSION, Question, Supply, cloud_of, needs_cuda

# The audit reads it back, as Runpod shows no country, and no data centre before it has chosen a host.
REGION_VARIABLE = "DSTACKD_REGION"


def pod_ticket(api: RunpodApi, name: str, order: Order) -> Ticket:
    offer = order.offer
    body = {"cloud": cloud_of(offer.region), "dataCenterIds": _data_centres(api, offer), **_compute(offer)}
    return _ticket("pods", name, order, body, max_volumes=FEW_VOLUMES)


def cluster_ticket(name: str, order: Order, size: int) -> Ticket:
    offer = order.offer
    compute = {"gpuTypeId": offer.instance_type, "gpuCountPerPod": len(offer.hardware.gpus), "podCount": size}
    body = {"type": "TRAINING", "dataCenterIds": [offer.region], "compute": compute}
    return _ticket("clusters", name, order, body, max_volumes=1)


def _ticket(kind: str, name: str, order: Order, placement: Json, *, max_volumes: int) -> Ticket:
    offer, container = order.offer, order.container
    assert container is not None
    body = {
        **placement,
        "name": name,
        "image": container.image,
        "entrypoint": ["/bin/sh"],
        "cmd": ["-c", container_script(order.public_key, hidden=["RUNPOD_API_KEY"])],
        "env": {"RUNPOD_POD_USER": "0", REGION_VARIABLE: offer.region},  # Root, whoever the image's user is.
        "ports": ["22/tcp"],
        "disk": max(1, offer.hardware.disk_mib // MIB_PER_GB),
    }
    mounts = [{"volumeId": disk_id, "path": path} for path, disk_id in container.volumes.items()]
    if len(mounts) > max_volumes:
        raise Fatal(f"The job has {len(mounts)} `volumes`, and Runpod mounts at most {max_volumes}.")
    if mounts:
        body["mounts"] = {"network": mounts}
    request = {"kind": kind, "body": body, "has_login": container.login is not None}
    secrets = logins.as_secrets(container.login) if container.login else {}
    return Ticket(order.token, offer.region, None, CONTAINER_USER, request, secrets)


def _compute(offer: Offer) -> Json:
    hardware = offer.hardware
    if not (count := len(hardware.gpus)):
        return {"cpu": {"id": flavour_of(offer.instance_type), "vcpuCount": hardware.cpus}}
    # These choose among hosts. Rounding up could rule out the one that the offer describes.
    gpu = {
        "id": offer.instance_type,
        "count": count,
        "minVcpuCountPerGpu": max(1, hardware.cpus // count),
        "minRamPerGpu": max(1, hardware.memory_mib // MIB_PER_GB // count),
    }
    if needs_cuda(hardware):
        gpu["minCudaVersion"] = LEAST_CUDA_VERSION
    return {"gpu": gpu}


def _data_centres(api: RunpodApi, offer: Offer) -> list[str]:
    """A request cannot name a country, so it names the data centres there. With none, Runpod chooses."""
    if offer.region == ANY_COUNTRY:
        return []
    if not is_community(offer.region):
        return [offer.region]
    supply = Question.about(offer.hardware, offer.region).ask(api).get(offer.instance_type, Supply())
    if not supply.data_centres:
        raise NoCapacity(f"Runpod names no data centre in {offer.region} that has such a machine for now.")
    return list(supply.data_centres)
