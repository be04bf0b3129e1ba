from uuid import uuid4

import pytest

from backends.errors import Fatal, NotAllowed, OverQuota
from tests.backends.gcp.support import FAR_REGION, REGION, launched, order, sent
from tests.backends.support import KEY, make_backend
from tests.standins.clouds.gcp.operations import OVER_QUOTA
from tests.standins.clouds.gcp.wire import last


def rules_for(cloud, request):
    return [
        (rule.get("sourceRanges") or rule["sourceTags"], rule["allowed"])
        for rule in cloud.firewalls.values()
        if rule["targetTags"] == request["tags"]["items"]
        and rule["network"] == request["networkInterfaces"][0]["network"]
    ]


def test_a_subnet_is_the_named_one_or_the_first_that_takes_machines(cloud):
    cloud.add_subnet("lab", REGION, "a-proxy", purpose="REGIONAL_MANAGED_PROXY")
    cloud.add_subnet("lab", REGION, "a-six", stackType="IPV6_ONLY")
    named, first = cloud.add_subnet("lab", REGION, "c"), cloud.add_subnet("lab", REGION, "b")
    for subnets, expected in (({}, first), ({REGION: "c"}, named)):
        backend = make_backend(cloud, vpc_name="lab", subnetworks=subnets)
        assert sent(cloud, backend)["networkInterfaces"][0]["subnetwork"] == expected
    with pytest.raises(Fatal, match=f"no VPC lab with a subnet in {FAR_REGION}"):
        backend.check()
    with pytest.raises(Fatal, match=r"no usable subnet d .*: b, c\."):
        make_backend(cloud, vpc_name="lab", subnetworks={REGION: "d"}).check()


def test_the_server_uses_the_public_address_unless_there_is_none(cloud, backend):
    cloud.public_address = lambda _: "198.51.100.1"
    machine = backend.find(launched(backend))
    assert (machine.hostname, machine.internal_address) == ("198.51.100.1", cloud.vms[0].address)
    private = make_backend(cloud, public_ips=False, nat_check=False)
    assert private.find(launched(private)).hostname == cloud.vms[1].address


def test_private_machines_need_a_nat_that_serves_their_subnet(cloud):
    backend = make_backend(cloud, public_ips=False, regions=[REGION])
    cloud.add_nat("default", FAR_REGION)
    cloud.add_nat("not-default", REGION)
    cloud.add_nat("default", REGION, only=["projects/p/regions/r/subnetworks/other"])
    with pytest.raises(Fatal, match=f"no Cloud NAT .* in {REGION}.*`nat_check: false`"):
        backend.check()
    cloud.add_nat("default", REGION, only=[served := cloud.add_subnet("default", REGION, "served")])
    backend.check()
    assert sent(cloud, backend)["networkInterfaces"][0]["subnetwork"] == served


def test_hosts_and_gateways_each_get_their_rules(cloud, backend):
    assert rules_for(cloud, sent(cloud, backend)) == [
        (["0.0.0.0/0"], [{"IPProtocol": "tcp", "ports": ["22"]}]),
        (["dstackd-host"], [{"IPProtocol": "all"}]),
    ]
    gateway = backend.launch(backend.prepare_gateway(uuid4(), "door", REGION, KEY))
    assert rules_for(cloud, cloud.requests[gateway.id]) == [
        (["0.0.0.0/0"], [{"IPProtocol": "tcp", "ports": ["22", "80", "443"]}])
    ]
    tunnels = (["dstackd-gateway"], [{"IPProtocol": "tcp", "ports": ["22"]}])
    assert tunnels in rules_for(cloud, sent(cloud, backend))


def test_a_gateway_chooses_its_own_address_and_architecture(cloud):
    def door(has_public_hosts, **fields):
        backend = make_backend(cloud, public_ips=has_public_hosts)
        return cloud.requests[
            backend.launch(backend.prepare_gateway(uuid4(), "door", REGION, KEY, **fields)).id
        ]

    arm = door(False, instance_type="c4a-standard-4")
    assert arm["networkInterfaces"][0]["accessConfigs"]
    assert "arm64" in arm["disks"][0]["initializeParams"]["sourceImage"]
    with pytest.raises(Fatal, match="`public_ip: false`"):
        door(True, is_public=False)
    cloud.add_nat("default", REGION)
    assert not door(True, is_public=False)["networkInterfaces"][0].get("accessConfigs")


def test_vpcs_whose_long_names_start_alike_have_rules_of_their_own(cloud):
    for vpc in ("x" * 62 + "a", "x" * 62 + "b"):
        cloud.add_subnet(vpc, REGION, vpc)
        assert len(rules_for(cloud, sent(cloud, make_backend(cloud, vpc_name=vpc)))) == 2


def test_a_worker_that_loses_the_race_for_a_rule_goes_on(cloud, backend):
    for _ in ["image", "subnets", "ssh rule"]:
        cloud.hook("after", "other", lambda: None)
    cloud.hook("after", "other", lambda: launched(make_backend(cloud)))
    launched(backend)
    assert (len(cloud.machines()), len(cloud.firewalls)) == (2, 2)


def test_a_rule_that_cannot_be_made_stops_the_launch(cloud, backend):
    cloud.doomed["firewalls.insert"] = OVER_QUOTA
    with pytest.raises(OverQuota):
        backend.prepare(order())
    cloud.denied.add((cloud.project, "compute.firewalls.create"))
    with pytest.raises(NotAllowed, match=r"compute\.firewalls\.create"):
        backend.prepare(order())


@pytest.mark.parametrize(("denied", "rules"), [("create", 0), ("get", 0), ("nothing", 2)])
def test_a_shared_vpc_works_with_or_without_the_right_to_its_firewall(cloud, denied, rules):
    subnet = cloud.add_subnet("shared", REGION, "ours", project="host")
    cloud.denied.add(("host", f"compute.firewalls.{denied}"))
    backend = make_backend(
        cloud, regions=[REGION], vpc_name="shared", vpc_project_id="host", public_ips=False
    )
    assert all(finding.is_ok for finding in backend.diagnose())
    request = sent(cloud, backend)
    assert (request["networkInterfaces"][0]["subnetwork"], len(rules_for(cloud, request))) == (subnet, rules)


def test_a_cluster_gets_the_interfaces_that_its_type_has(cloud):
    extra = [f"data-{n}" for n in range(8)]
    for vpc in extra:
        cloud.add_subnet(vpc, REGION, vpc)
    roce = [last(cloud.add_subnet("roce", REGION, f"roce-{n}")) for n in range(8)]
    backend = make_backend(cloud, extra_vpcs=extra, roce_vpcs=["roce"])

    def interfaces(instance_type, **fields):
        request = sent(cloud, backend, instance_type, gpus="H100", **fields)
        return [(last(it["subnetwork"]), it.get("nicType")) for it in request["networkInterfaces"]]

    fast = [(name, "GVNIC") for name in ["default", *extra]]
    assert interfaces("a3-megagpu-8g") == [("default", None)]
    assert interfaces("g2-standard-4", is_clustered=True) == fast[:1]
    assert interfaces("a3-highgpu-8g", is_clustered=True) == fast[:5]
    assert interfaces("a3-megagpu-8g", is_clustered=True) == fast
    assert interfaces("a4-highgpu-8g", is_clustered=True) == fast[:2] + [(name, "MRDMA") for name in roce]
    with pytest.raises(Fatal, match="needs 8 subnets of the RoCE VPC data-0, which has 1"):
        make_backend(cloud, roce_vpcs=["data-0"]).prepare(order("a4-highgpu-8g", is_clustered=True))


def test_an_image_without_gvnic_still_joins_a_cluster(cloud):
    cloud.add_image(cloud.project, "old", guestOsFeatures=[])
    backend = make_backend(cloud, os_images={"cpu": {"name": "old", "user": "ann"}})
    assert "nicType" not in sent(cloud, backend, is_clustered=True)["networkInterfaces"][0]
