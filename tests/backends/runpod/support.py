from dataclasses import replace
from uuid import uuid4

from backends.protocol import Container, Order
from tests.backends.support import KEY, rows
from tests.standins.clouds.runpod import RunpodCloud

REGION, FAR_REGION = RunpodCloud.REGIONS
SMALL, GPU, BIG, AMD = RunpodCloud.SMALL, RunpodCloud.GPU, RunpodCloud.BIG, RunpodCloud.AMD


def listings(backend, *more_rows):
    """By type, region, and whether it is a cluster."""
    found = backend.survey(rows(*RunpodCloud.catalogue(), *more_rows))
    return {
        (it.offer.instance_type, it.offer.region, bool(it.traits.group_sizes)): it for it in found.listings
    }


def order(backend, instance_type=SMALL, region=REGION, *, is_cluster=False, **container):
    offer = listings(backend)[instance_type, region, is_cluster].offer
    offer = replace(offer, hardware=replace(offer.hardware, disk_mib=100 * 1024))
    container = Container(**{"image": "team/trainer:1", **container})
    return Order(uuid4(), "pool-0", offer, KEY, container=container)


def launched(backend, *arguments, size=None, **container):
    wanted = order(backend, *arguments, is_cluster=bool(size), **container)
    ticket = backend.prepare_group(wanted, size) if size else backend.prepare(wanted)
    backend.launch(ticket)
    return ticket
