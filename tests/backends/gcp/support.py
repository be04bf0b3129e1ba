from uuid import uuid4

from backends.offers import Gpu, Hardware, Offer
from backends.protocol import Order
from backends.resources import GpuVendor
from backends.types import BackendType
from tests.backends.support import KEY
from tests.standins.clouds.gcp import GcpCloud

REGION, FAR_REGION = GcpCloud.REGIONS
ZONE, SECOND_ZONE = GcpCloud.zones(REGION)


def order(
    instance_type=GcpCloud.SMALL, *, gpus="", spot=False, arch=None, disk_gb=100, name="pool-0", **fields
):
    """`gpus` is such as "T4 T4"."""
    cards = tuple(Gpu(GpuVendor.NVIDIA, model, 16 * 1024) for model in gpus.split())
    hardware = Hardware(2, 8192, disk_gb * 1024, cards, arch)
    offer = Offer(BackendType.GCP, REGION, instance_type, hardware, spot=spot, availability_zone=ZONE)
    return Order(uuid4(), name, offer, KEY, **fields)


def launched(backend, *arguments, **fields):
    ticket = backend.prepare(order(*arguments, **fields))
    backend.launch(ticket)
    return ticket


def sent(cloud, backend, *arguments, **fields):
    """Launch a machine, and return what the cloud was sent and has accepted."""
    return cloud.requests[backend.find(launched(backend, *arguments, **fields)).id]
