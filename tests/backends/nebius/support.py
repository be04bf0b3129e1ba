"""It does not import the stand-in, so that only a process that runs these tests loads the SDK."""

from dataclasses import replace
from uuid import uuid4

from backends.protocol import Order
from tests.backends import support
from tests.backends.support import KEY, rows

REGION, FAR_REGION = "eu-north1", "us-central1"
SERVER_ID = uuid4()


def make_backend(cloud, **fields):
    return support.make_backend(cloud, server_id=SERVER_ID, **fields)


def survey(backend, lines):
    return backend.survey(rows(*lines))


def listings(backend, lines):
    """Those of the first region, by instance type and whether it is spot."""
    found = survey(backend, lines).listings
    return {(it.offer.instance_type, it.offer.spot): it for it in found if it.offer.region == REGION}


def order_for(listing, name="pool-0", **fields):
    offer = replace(listing.offer, hardware=replace(listing.offer.hardware, disk_mib=100 * 1024))
    return Order(uuid4(), name, offer, KEY, details=listing.details, **fields)


def launched(backend, listing, **fields):
    ticket = backend.prepare(order_for(listing, **fields))
    backend.launch(ticket)
    return ticket
