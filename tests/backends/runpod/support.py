from dataclasses import replace
from uuid import uuid4

from backends.catalogue import read_rows
from backends.protocol import Container, Order, RegistryLogin
from backends.runpod.backend import RunpodBackend
from tests.standins.clouds.runpod import RunpodCloud
from tests.support.clouds import CATALOGUE_HEADER

REGION, FAR_REGION = RunpodCloud.REGIONS
SMALL, GPU, BIG, AMD = RunpodCloud.SMALL, RunpodCloud.GPU, RunpodCloud.BIG, RunpodCloud.AMD
LOGIN = RegistryLogin("robot", "pull-s3cret")


def make_backend(cloud, **fields):
    return RunpodBackend(RunpodBackend.CONFIG.model_validate(cloud.config | fields), uuid4())


def listings(backend, *more_rows):
    """By type, region, and whether it is a cluster."""
    found = backend.survey(read_rows("\n".join([CATALOGUE_HEADER, *RunpodCloud.catalogue(), *more_rows])))
    return {
        (it.offer.instance_type, it.offer.region, bool(it.traits.group_sizes)): it for it in found.listings
    }


def order(backend, instance_type=SMALL, region=REGION, *, is_cluster=False, **container):
    offer = listings(backend)[instance_type, region, is_cluster].offer
    offer = replace(offer, hardware=replace(offer.hardware, disk_mib=100 * 1024))
    container = Container(**{"image": "team/trainer:1", **container})
    return Order(uuid4(), "pool-0", offer, "ssh-ed25519 AAAA dstackd", container=container)


def launched(backend, *arguments, size=None, **container):
    wanted = order(backend, *arguments, is_cluster=bool(size), **container)
    ticket = backend.prepare_group(wanted, size) if size else backend.prepare(wanted)
    backend.launch(ticket)
    return ticket
