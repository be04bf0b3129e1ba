"""Backends at the stand-in, and what tests ask of them."""

from dataclasses import replace
from uuid import uuid4

from backends.offers import Offer
from backends.protocol import Order
from backends.types import BackendType
from tests.backends import support
from tests.backends.support import KEY, rows
from tests.standins.clouds.aws import AwsCloud

REGION, OTHER_REGION = AwsCloud.REGIONS
ZONE, OTHER_ZONE = f"{REGION}a", f"{REGION}b"


def line(instance_type, *, gpu="", arch="x86", flags="", region=REGION):
    gpus = f"1,Some,24.0,False,,{gpu}" if gpu else "0,,,False,,"
    return f"{instance_type},{region},1.0,4,16.0,{gpus},{flags},{arch},{{}}"


ROWS = list(rows(*AwsCloud.catalogue()))


def make_backend(cloud, server_id=None, **fields):
    """For one region, unless `regions` says otherwise."""
    return support.make_backend(cloud, server_id=server_id, **{"regions": [REGION]} | fields)


def order(instance_type=AwsCloud.SMALL, *, zone=ZONE, disk_gb=100, spot=False, row=None, **fields):
    row = row or next((it for it in ROWS if it.instance_type == instance_type), ROWS[0])
    hardware = replace(row.hardware, disk_mib=disk_gb * 1024)
    offer = Offer(BackendType.AWS, zone[:-1], instance_type, hardware, 1.0, spot, zone)
    return Order(uuid4(), "pool-0", offer, KEY, **fields)


def launch(backend, *args, **fields):
    ticket = backend.prepare(order(*args, **fields))
    backend.launch(ticket)
    return ticket


def calls(cloud, operation):
    return [call for call in cloud.received if call.operation == operation]


def add_vpc(cloud, routes, *, name=None, region=REGION):
    """Return its id and its subnets' ids. `routes` has, for each zone, where its default route leads."""
    ec2 = cloud.ec2(region)
    vpc = ec2.create_vpc("10.0.0.0/16", tags=[{"Key": "Name", "Value": name}] if name else [])
    gateway = ec2.create_internet_gateway()
    ec2.attach_internet_gateway(gateway.id, vpc.id)
    subnets = {}
    for number, (zone, target) in enumerate(routes.items()):
        subnet = subnets[zone] = ec2.create_subnet(vpc.id, f"10.0.{number}.0/24", availability_zone=zone).id
        table = ec2.create_route_table(vpc.id)
        ec2.associate_route_table(table.id, subnet_id=subnet)
        if target == "internet":
            ec2.create_route(table.id, "0.0.0.0/0", gateway_id=gateway.id)
        elif target == "nat":
            ec2.create_route(table.id, "0.0.0.0/0", nat_gateway_id=ec2.create_nat_gateway(subnet, None).id)
    return vpc.id, subnets
