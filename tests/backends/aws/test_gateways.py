from uuid import uuid4

import pytest

from backends.errors import Fatal
from tests.backends.aws.support import OTHER_ZONE, REGION, ZONE, add_vpc, launch, make_backend
from tests.backends.support import KEY


def door(cloud, backend, **fields):
    backend.launch(backend.prepare_gateway(uuid4(), "door", REGION, KEY, **fields))
    return cloud.vms[-1]


def test_a_gateway_chooses_its_own_address_and_may_reach_private_hosts(cloud):
    vpc_id, subnets = add_vpc(cloud, {ZONE: "nat", OTHER_ZONE: "internet"})
    backend = make_backend(cloud, vpc_ids={REGION: vpc_id}, public_ips=False)
    launch(backend)
    for is_public, zone in ((True, OTHER_ZONE), (False, ZONE)):
        (interface,) = door(cloud, backend, is_public=is_public).request["NetworkInterfaces"]
        assert (interface["SubnetId"], interface["AssociatePublicIpAddress"]) == (subnets[zone], is_public)
    assert cloud.sources(cloud.vms[0].groups, 22) >= set(cloud.vms[1].groups)

    with pytest.raises(Fatal, match="subnets in two zones"):
        door(cloud, backend, is_behind_balancer=True)
    with pytest.raises(Fatal, match="`public_ip: false`"):
        door(cloud, make_backend(cloud), is_public=False)


def test_a_gateway_of_a_type_that_hosts_cannot_have_gets_its_zone_and_image(cloud, backend):
    cloud.instance_types.append("t4g.small")
    cloud.not_offered.add((ZONE, "t4g.small"))
    vm = door(cloud, backend, instance_type="t4g.small")
    assert (vm.zone, cloud.images[REGION][vm.request["ImageId"]]["Architecture"]) == (OTHER_ZONE, "arm64")
