"""Any backend at its stand-in, and the steps that tests take with it."""

from dataclasses import replace
from uuid import uuid4

from backends.catalogue import read_rows
from backends.protocol import (
    Container,
    MachineState,
    Order,
    RegistryLogin,
)
from backends.registry import backend_class
from dstackd.core.ssh_keys import generate_key_pair
from fleets.models import Launch
from tests.support.clouds import (
    CATALOGUE_HEADER,
)

KEY = generate_key_pair("dstackd").public
IMAGE = "registry.example.com/team/trainer:1"
LOGIN = RegistryLogin("robot", "pull-s3cret")


def make_backend(cloud, config=None, *, server_id=None, **fields):
    """`fields` replace those of `config`, which is the cloud's own unless it is given."""
    loaded = backend_class(cloud.TYPE)
    return loaded(loaded.CONFIG.model_validate((config or cloud.config) | fields), server_id or uuid4())


def rows(*lines):
    """Of the price catalogue."""
    return read_rows("\n".join([CATALOGUE_HEADER, *lines]))


def survey(backend, cloud):
    return backend.survey(rows(*cloud.catalogue()))


def listing_of(backend, cloud, instance_type, *, spot=False, as_group=False):
    return next(
        it
        for it in survey(backend, cloud).listings
        if (it.offer.instance_type, it.offer.region, it.offer.spot) == (instance_type, cloud.REGIONS[0], spot)
        and bool(it.traits.group_sizes) == as_group
    )


def prepare(backend, cloud, instance_type=None, *, spot=False, group_size=None, **fields):
    """Return a ticket as it comes back from the database."""
    listing = listing_of(backend, cloud, instance_type or cloud.SMALL, spot=spot, as_group=bool(group_size))
    offer = replace(listing.offer, availability_zone=min(listing.zones, default=None))
    if listing.disk_range_gb:
        offer = replace(offer, hardware=replace(offer.hardware, disk_mib=300 * 1024))
    if listing.traits.is_divisible:
        offer = replace(offer, hardware=replace(offer.hardware, cpus=1, memory_mib=1024))
    if offer.is_container:
        fields.setdefault("container", Container(IMAGE))
    order = Order(uuid4(), "pool-0", offer, KEY, details=listing.details, **fields)
    stored = Launch()
    stored.ticket = backend.prepare_group(order, group_size) if group_size else backend.prepare(order)
    assert LOGIN.password not in str(stored.ticket.request)
    return stored.ticket


def is_gone(machine):
    return machine is None or machine.state is MachineState.GONE


def end(backend, cloud, ticket):
    """As the loop does: until the backend says that it is over."""
    cloud.is_slow = False
    assert any(is_gone(backend.terminate(ticket)) for _ in range(4))


def billed(cloud):
    return [*cloud.machines(), *cloud.addresses(), *cloud.leftovers()]
