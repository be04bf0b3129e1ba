from dataclasses import replace
from uuid import uuid4

import pytest

from backends.errors import Fatal, NoCapacity, NotAllowed, Throttled
from backends.protocol import TOKEN_TAG, Loss, MachineState
from tests.backends.aws.support import (
    OTHER_REGION,
    OTHER_ZONE,
    REGION,
    ZONE,
    add_vpc,
    calls,
    launch,
    line,
    make_backend,
    order,
)
from tests.backends.support import KEY, rows


def image_of(cloud, vm):
    return cloud.images[vm.region][vm.request["ImageId"]]


def test_each_kind_of_machine_boots_its_public_image_on_a_disk_that_holds_it(cloud, backend):
    cloud.instance_types += ["m7g.large", "g5g.xlarge"]
    forged = "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04) 20990101"
    cloud.add_image(REGION, forged, owner="111122223333", CreationDate="2099-01-01T00:00:00.000Z")
    for text, name, disk_gb in (
        (line(cloud.SMALL), "noble-24.04-amd64", 50),
        (line("m7g.large", arch="arm"), "noble-24.04-arm64", 50),
        (line(cloud.GPU, gpu="nvidia"), "Learning Base OSS", 75),
        (line("g5g.xlarge", gpu="nvidia", arch="arm"), "Learning ARM64 Base OSS", 75),
    ):
        (row,) = rows(text)
        ticket = launch(backend, row.instance_type, row=row, disk_gb=50)
        vm = cloud.vms[-1]
        assert name in image_of(cloud, vm)["Name"] != forged
        assert (ticket.user, vm.disk_gb) == ("ubuntu", disk_gb)


def test_the_newest_of_the_users_own_images_boots_with_its_user_and_device(cloud):
    cloud.add_image(REGION, "base-1")
    newest = cloud.add_image(
        REGION, "base-2", CreationDate="2026-02-01T00:00:00.000Z", RootDeviceName="/dev/xvda"
    )
    cloud.add_image(REGION, "base-3", CreationDate="2026-03-01T00:00:00.000Z", State="pending")
    cloud.add_image(REGION, "base-4", CreationDate="2026-04-01T00:00:00.000Z", architecture="arm64")
    backend = make_backend(cloud, os_images={"cpu": {"name": "base-*", "user": "admin"}})
    assert launch(backend).user == "admin"
    (vm,) = cloud.vms
    assert (vm.request["ImageId"], vm.request["BlockDeviceMappings"][0]["DeviceName"]) == (
        newest,
        "/dev/xvda",
    )
    assert "user=admin\n" in vm.boot_script
    with pytest.raises(Fatal, match=r"no image for g5\.xlarge"):
        backend.prepare(order(cloud.GPU))

    del cloud.images[REGION][newest]
    with pytest.raises(Fatal, match="InvalidAMIID"):
        launch(backend)
    launch(backend)
    assert image_of(cloud, cloud.vms[1])["Name"] == "base-1"


def test_a_launch_carries_tags_profile_and_imdsv2(cloud):
    cloud.instance_profiles.add("trainer")
    backend = make_backend(cloud, iam_instance_profile="trainer", tags={"team": "ml", "cost": "a"})
    ticket = launch(backend, tags={"cost": "b", TOKEN_TAG: "forged"}, spot=True)
    (call,) = calls(cloud, "RunInstances")
    tags = {"Name": "pool-0", "team": "ml", "cost": "b", **backend.ownership_tags(ticket.token)}
    assert call.tags_for("instance") == call.tags_for("volume") == tags
    assert call.params["IamInstanceProfile"] == {"Name": "trainer"}
    assert call.params["MetadataOptions"] == {"HttpTokens": "required", "HttpPutResponseHopLimit": 2}
    assert call.params["InstanceMarketOptions"]["SpotOptions"]["SpotInstanceType"] == "one-time"
    assert cloud.secret_key not in str(ticket)
    backend.terminate(ticket)
    assert cloud.ec2(REGION).volumes == {}


def test_a_subnet_is_chosen_by_its_routes(cloud):
    vpc_id, subnets = add_vpc(cloud, {ZONE: "internet", OTHER_ZONE: "nat"}, name="ml")
    public = make_backend(cloud, vpc_name="ml")
    private = make_backend(cloud, vpc_ids={REGION: vpc_id}, public_ips=False)
    for backend, zone, other in ((public, ZONE, OTHER_ZONE), (private, OTHER_ZONE, ZONE)):
        ticket = launch(backend, zone=zone)
        (interface,) = cloud.vms[-1].request["NetworkInterfaces"]
        assert (interface["SubnetId"], interface["AssociatePublicIpAddress"]) == (subnets[zone], zone == ZONE)
        assert backend.find(ticket).hostname == cloud.vms[-1].address
        with pytest.raises(NoCapacity, match=f"no usable subnet in {other}"):
            backend.prepare(order(zone=other))


def rules_of(cloud, ticket):
    group = cloud.ec2(REGION).get_security_group_from_id(
        ticket.request["run"]["NetworkInterfaces"][0]["Groups"][0]
    )
    return {
        (side, rule.from_port if rule.ip_protocol == "tcp" else "all", rule.ip_range.get("CidrIp", "itself"))
        for side, rules in (("in", group.ingress_rules), ("out", group.egress_rules))
        for rule in rules
    }


HOST_RULES = {
    ("in", 22, "0.0.0.0/0"),
    ("in", "all", "itself"),
    ("out", "all", "itself"),
    ("out", "all", "0.0.0.0/0"),
}


def test_hosts_and_gateways_have_their_own_rules(cloud, backend):
    assert rules_of(cloud, backend.prepare(order())) == HOST_RULES
    opened = {("in", port, "0.0.0.0/0") for port in (22, 80, 443)} | {("out", "all", "0.0.0.0/0")}
    assert rules_of(cloud, backend.prepare_gateway(uuid4(), "door", REGION, KEY)) == opened


@pytest.mark.parametrize("operation", ["CreateSecurityGroup", "AuthorizeSecurityGroupIngress"])
def test_workers_that_race_for_the_security_group_share_it(cloud, backend, operation):
    rival, tickets = make_backend(cloud, backend.server_id), []

    def overtake():
        looks = len(calls(cloud, "DescribeSecurityGroups"))
        if looks == (1 if operation == "CreateSecurityGroup" else 2):
            tickets.append(rival.prepare(order()))
        else:
            cloud.hook("before", "other", overtake)

    cloud.hook("before", "other", overtake)
    tickets.append(backend.prepare(order()))
    assert len(calls(cloud, operation)) == (2 if operation == "CreateSecurityGroup" else 4)
    assert tickets[0].request["run"]["NetworkInterfaces"] == tickets[1].request["run"]["NetworkInterfaces"]
    assert rules_of(cloud, tickets[1]) == HOST_RULES


def test_a_group_that_shows_late_or_was_left_half_made_is_finished(cloud, backend):
    cloud.read_lag, cloud.denied = 1, {"ec2:AuthorizeSecurityGroupEgress"}
    with pytest.raises(Throttled, match="does not show the security group"):
        backend.prepare(order())
    with pytest.raises(NotAllowed):
        backend.prepare(order())
    cloud.denied = set()
    assert rules_of(cloud, backend.prepare(order())) == HOST_RULES
    assert len(calls(cloud, "AuthorizeSecurityGroupIngress")) == 2


def test_sources_of_ssh_that_an_admin_has_narrowed_stay_so(cloud, backend):
    group_id = backend.prepare(order()).request["run"]["NetworkInterfaces"][0]["Groups"][0]
    for rule in cloud.ec2(REGION).get_security_group_from_id(group_id).ingress_rules:
        if rule.ip_protocol == "tcp":
            rule.ip_range = {"CidrIp": "10.1.0.0/16"}
    rules = rules_of(cloud, make_backend(cloud, backend.server_id).prepare(order()))
    assert {source for _, port, source in rules if port == 22} == {"10.1.0.0/16"}


def test_a_machine_that_reads_miss_is_not_launched_twice(cloud, backend):
    ticket = backend.prepare(order())
    cloud.read_lag = 2
    machine = backend.launch(ticket)
    assert backend.find(ticket) is backend.terminate(ticket) is None
    assert backend.launch(ticket).id == machine.id
    assert backend.terminate(ticket).state is MachineState.LEAVING
    assert cloud.machines() == []


def test_a_zone_that_is_sold_out_or_lacks_the_type_has_no_capacity(cloud, backend):
    cloud.sold_out, cloud.not_offered = {(ZONE, cloud.SMALL)}, {(ZONE, cloud.GPU)}
    for instance_type in (cloud.SMALL, cloud.GPU):
        with pytest.raises(NoCapacity, match=ZONE):
            launch(backend, instance_type)
    launch(backend, zone=OTHER_ZONE)
    assert [vm.zone for vm in cloud.machines()] == [OTHER_ZONE]


def test_a_machine_without_this_servers_id_is_left_alone(cloud, backend):
    ticket = launch(backend, spot=True)
    (resource,) = backend.inventory().resources
    (vm,) = cloud.vms
    assert make_backend(cloud).terminate(ticket) is None
    vm.tags = {}
    assert backend.terminate(ticket) is None
    backend.remove(resource)
    assert vm.state == "running"
    cloud.interrupt(vm)
    assert backend.find(ticket).loss is Loss.INTERRUPTED


def test_a_stopped_machine_is_listed_until_it_is_terminated(cloud, backend):
    ticket = launch(backend)
    cloud.end(cloud.vms[0], "stopped")
    assert backend.find(ticket).state is MachineState.STOPPED
    assert [it.is_stopped for it in backend.inventory().resources] == [True]
    backend.terminate(ticket)
    assert cloud.machines() == []


def test_the_inventory_covers_regions_that_are_no_longer_configured(cloud, backend):
    ticket = launch(backend, zone=f"{OTHER_REGION}a")
    assert [(it.region, it.token) for it in backend.inventory().resources] == [(OTHER_REGION, ticket.token)]
    cloud.denied = {OTHER_REGION}
    assert backend.inventory().unseen == {}
    assert list(make_backend(cloud, regions=list(cloud.REGIONS)).inventory().unseen) == [OTHER_REGION]
    cloud.denied = set(cloud.REGIONS)
    with pytest.raises(NotAllowed):
        backend.inventory()


def test_each_kind_of_reservation_is_launched_into_as_it_demands(cloud, backend):
    backend.create_placement_group(REGION, "", "theirs", uuid4())
    for fields, takes_group in (
        ({"Tenancy": "dedicated"}, True),
        ({"ReservationType": "capacity-block"}, False),
        ({"PlacementGroupArn": f"arn:aws:ec2:{REGION}:{cloud.account_id}:placement-group/theirs"}, False),
    ):
        name = cloud.add_reservation(ZONE, cloud.BIG, 1, **fields)
        (found,) = backend.find_reservations(name.upper())
        assert backend.fabrics_of(order(cloud.BIG).offer, {}, found) == [""] * takes_group
        ticket = launch(backend, cloud.BIG, reservation=found)
        assert (cloud.vms[-1].reservation, cloud.vms[-1].spot) == (name, False)
    again = replace(
        ticket, request=ticket.request | {"run": ticket.request["run"] | {"ClientToken": "other"}}
    )
    with pytest.raises(NoCapacity, match="ReservationCapacityExceeded"):
        backend.launch(again)


def test_a_reservation_is_missing_only_if_every_region_says_so(cloud):
    backend = make_backend(cloud, regions=list(cloud.REGIONS))
    waiting = cloud.add_reservation(ZONE, cloud.BIG, 1, State="scheduled")
    active = cloud.add_reservation(ZONE, cloud.BIG, 1)
    assert backend.find_reservations(waiting) == backend.find_reservations("cr-0123456789abcdef0") == []
    cloud.denied = {OTHER_REGION}
    assert [it.id for it in backend.find_reservations(active)] == [active]
    with pytest.raises(NotAllowed):
        backend.find_reservations("cr-0123456789abcdef0")


def test_a_placement_group_is_not_ready_until_aws_shows_it(cloud, backend):
    cloud.read_lag = 2
    with pytest.raises(Throttled):
        backend.create_placement_group(REGION, "", "ours", token := uuid4())
    backend.create_placement_group(REGION, "", "ours", token)
    assert cloud.groups == {(REGION, "ours"): {"Name": "ours", **backend.ownership_tags(token)}}
