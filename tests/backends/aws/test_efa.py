"""EFA interfaces, and the Elastic IP that a machine with several needs."""

import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES

from backends.errors import NotAllowed, OverQuota, Unsure
from backends.protocol import MachineState, ResourceKind
from tests.backends.aws.support import REGION, ZONE, add_vpc, calls, launch, make_backend, order


def test_a_clustered_machine_gets_every_efa_interface_that_its_type_has(cloud, backend):
    cloud.instance_types += ["g5.48xlarge", "p6-b300.48xlarge"]
    for instance_type, is_clustered, kinds in (
        (cloud.BIG, False, [None]),
        (cloud.SMALL, True, [None]),
        ("g5.48xlarge", True, ["efa"]),
        (cloud.BIG, True, ["efa"] + ["efa-only"] * 31),
        ("p6-b300.48xlarge", True, [None] + ["efa-only"] * 16),
    ):
        ticket = launch(backend, instance_type, is_clustered=is_clustered)
        assert [it.get("InterfaceType") for it in cloud.vms[-1].request["NetworkInterfaces"]] == kinds
        assert (backend.find(ticket).hostname is None) == (len(kinds) > 1)


def test_the_cards_are_the_same_with_an_sdk_that_does_not_describe_them(cloud, backend, monkeypatch):
    for instance_type, first, last in ((cloud.BIG, 0, 31), ("p6-b300.48xlarge", 1, 16)):
        for card in INSTANCE_TYPES[instance_type]["NetworkInfo"]["NetworkCards"]:
            monkeypatch.delitem(card, "InterfaceTypes")
        interfaces = backend.prepare(order(instance_type, is_clustered=True)).request["run"][
            "NetworkInterfaces"
        ]
        cards = [it.get("NetworkCardIndex", 0) for it in interfaces if "InterfaceType" in it]
        assert cards == list(range(first, last + 1))


def test_a_private_cluster_needs_no_elastic_ip(cloud):
    vpc_id, _ = add_vpc(cloud, {ZONE: "nat"})
    backend = make_backend(cloud, vpc_ids={REGION: vpc_id}, public_ips=False)
    ticket = launch(backend, cloud.BIG, is_clustered=True)
    assert backend.complete(ticket, backend.find(ticket)).hostname == cloud.vms[0].address
    assert cloud.addresses() == []


@pytest.fixture
def ticket(cloud, backend):
    return launch(backend, cloud.BIG, is_clustered=True, tags={"team": "ml"})


def lose_answer_to_call_after(cloud, operation):
    seen = len(calls(cloud, operation))

    def wait():
        if len(calls(cloud, operation)) > seen:
            cloud.fail("other", "drop_after")
        else:
            cloud.hook("after", "other", wait)

    cloud.hook("after", "other", wait)


@pytest.mark.parametrize(
    ("before", "read_lag", "allocations"),
    [("DescribeAddresses", 0, 1), ("DescribeAddresses", 1, 2), ("AllocateAddress", 0, 1)],
    ids=["allocating", "allocating, with reads that lag", "associating"],
)
def test_a_lost_answer_leaks_no_address(cloud, backend, ticket, before, read_lag, allocations):
    machine = backend.find(ticket)
    cloud.read_lag = read_lag
    lose_answer_to_call_after(cloud, before)
    with pytest.raises(Unsure):
        backend.complete(ticket, machine)
    successor = make_backend(cloud, backend.server_id)
    for _ in range(2):
        assert successor.complete(ticket, machine).hostname == cloud.vms[0].address
    assert (len(cloud.addresses()), len(calls(cloud, "AssociateAddress"))) == (allocations, 1)
    assert calls(cloud, "AllocateAddress")[0].tags_for("elastic-ip") == cloud.vms[0].tags

    cloud.read_lag = 0
    assert [successor.terminate(ticket).state for _ in range(2)] == [MachineState.LEAVING, MachineState.GONE]
    assert cloud.addresses() == []


def test_spare_addresses_are_released_before_they_fill_the_quota(cloud, backend, ticket):
    for _ in range(3):
        cloud.add_address(cloud.vms[0].tags)
    backend.complete(ticket, backend.find(ticket))
    assert (len(cloud.addresses()), calls(cloud, "AllocateAddress")) == (1, [])


def test_a_machine_is_not_gone_while_its_address_is_left(cloud, backend, ticket):
    backend.complete(ticket, backend.find(ticket))
    cloud.interrupt(cloud.vms[0])
    cloud.denied = {"ec2:ReleaseAddress"}
    with pytest.raises(NotAllowed):
        backend.terminate(ticket)
    cloud.denied = set()
    cloud.vms.clear()  # An hour later.
    assert (backend.terminate(ticket), cloud.addresses()) == (None, [])


def test_the_audit_sees_and_removes_only_this_servers_addresses(cloud, backend, ticket):
    strangers = [cloud.add_address({}) for _ in range(4)]
    backend.complete(ticket, backend.find(ticket))
    second = launch(backend, cloud.BIG, is_clustered=True)
    with pytest.raises(OverQuota, match="AddressLimitExceeded"):
        backend.complete(second, backend.find(second))

    (address,) = [it for it in backend.inventory().resources if it.kind is ResourceKind.ADDRESS]
    assert (address.token, address.price) == (ticket.token, 0.005)
    make_backend(cloud).remove(address)
    assert address.id in cloud.addresses()
    for _ in range(2):
        backend.remove(address)
    assert cloud.addresses() == strangers
