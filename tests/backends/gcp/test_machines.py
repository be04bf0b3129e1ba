from dataclasses import replace
from uuid import uuid4

import pytest

from backends.errors import BackendError, Fatal, OverQuota
from backends.protocol import SERVER_TAG, TOKEN_TAG, Loss, MachineState, ResourceKind
from tests.backends.gcp.support import FAR_REGION, REGION, ZONE, launched, order
from tests.backends.support import make_backend
from tests.standins.clouds.gcp.operations import INTERNAL_ERROR, OVER_QUOTA


def test_a_machine_that_shows_only_in_its_operation_is_not_given_up(cloud, backend):
    cloud.is_slow = cloud.hides_starting = True
    ticket = launched(backend)
    assert backend.find(ticket).state is backend.terminate(ticket).state is MachineState.STARTING
    cloud.hook("after", "find", cloud.catch_up)  # Between the look for it and the look for its operation.
    assert backend.terminate(ticket).state is MachineState.LEAVING
    cloud.catch_up()
    assert (backend.terminate(ticket).state, cloud.machines()) == (MachineState.GONE, [])


def test_errors_in_the_operation_come_from_find(cloud, backend):
    cloud.sold_out.add((ZONE, cloud.GPU))
    cloud.quotas["CPUS"] = 1
    cloud.doomed["instances.insert"] = INTERNAL_ERROR
    cases = [
        (launched(backend, cloud.GPU, gpus="L4"), Loss.NO_CAPACITY, "enough resources"),
        (launched(backend), Loss.OVER_QUOTA, "Quota 'CPUS' exceeded"),
        (launched(backend, "n2-standard-2"), None, "Internal error"),
    ]
    for ticket, loss, words in cases:
        machine = backend.find(ticket)
        assert (machine.state, machine.loss) == (MachineState.GONE, loss)
        assert words in machine.message
        assert backend.launch(ticket) == backend.terminate(ticket) == machine


def test_a_machine_is_known_after_gcp_has_forgotten_its_launch(cloud, backend):
    ticket, other = launched(backend, spot=True), launched(backend, spot=True)
    cloud.operations.clear()
    assert backend.launch(ticket).state is MachineState.RUNNING
    cloud.interrupt(cloud.vms[0])
    cloud.end(cloud.vms[1], "stopped")
    assert (backend.find(ticket).state, backend.find(ticket).loss) == (MachineState.GONE, Loss.INTERRUPTED)
    assert (backend.find(other).state, backend.find(other).loss) == (MachineState.STOPPED, None)
    assert [it.is_stopped for it in backend.inventory().resources] == [True]
    backend.terminate(other)
    assert cloud.machines() == []


def test_a_failed_deletion_is_told_and_tried_again(cloud, backend):
    ticket = launched(backend)
    cloud.doomed["instances.delete"] = INTERNAL_ERROR
    assert backend.terminate(ticket).state is MachineState.LEAVING
    cloud.is_slow = True
    with pytest.raises(BackendError, match="Internal error"):
        backend.terminate(ticket)
    assert backend.terminate(ticket).state is backend.find(ticket).state is MachineState.LEAVING
    assert (cloud.count("terminate"), backend.inventory().resources) == (2, [])
    cloud.catch_up()
    assert backend.terminate(ticket).state is MachineState.GONE


def test_another_servers_machine_is_never_touched(cloud, backend):
    ticket = launched(backend)
    (resource,) = backend.inventory().resources
    stranger = make_backend(cloud)
    stranger.remove(resource)
    assert stranger.find(ticket) is stranger.terminate(ticket) is None
    with pytest.raises(Fatal, match="only machines"):
        backend.remove(replace(resource, kind=ResourceKind.VOLUME))
    assert cloud.count("terminate") == 0


def test_the_inventory_is_paged_and_says_what_it_could_not_see(cloud, backend):
    cloud.page_size = 2
    ours = {SERVER_TAG: backend.server_id.hex, TOKEN_TAG: "edited"}
    ids = [cloud.add_machine(ours).id for _ in range(5)]
    far_disk = cloud.add_disk(f"{cloud.OTHER_REGION}-b", 73, ours)
    found = backend.inventory()
    assert [(it.id, it.token) for it in found.resources] == [(name, None) for name in [*ids, far_disk]]
    assert (found.resources[-1].price, found.unseen) == (pytest.approx(0.012), {})
    cloud.unreachable = {ZONE, FAR_REGION}
    found = backend.inventory()
    assert ([it.id for it in found.resources], set(found.unseen)) == ([far_disk], {REGION, FAR_REGION})


def test_a_boot_disk_is_a_volume_only_once_it_is_left_behind(cloud, backend):
    ticket = launched(backend)
    cloud.requests[cloud.vms[0].id]["disks"][0]["autoDelete"] = False
    assert [it.kind for it in backend.inventory().resources] == [ResourceKind.MACHINE]
    backend.terminate(ticket)
    assert [(it.kind, it.token) for it in backend.inventory().resources] == [
        (ResourceKind.VOLUME, ticket.token)
    ]


def test_a_placement_policy_is_its_makers_and_its_failures_show(cloud, backend):
    assert not backend.fabrics_of(order().offer, {}, None)
    cloud.doomed["resourcePolicies.insert"] = OVER_QUOTA
    with pytest.raises(OverQuota):
        backend.create_placement_group(REGION, "", "close", uuid4())
    backend.create_placement_group(REGION, "", "close", uuid4())
    launched_into = launched(backend, "n2-standard-2", placement_group="close")
    backend.terminate(launched_into)

    stranger = make_backend(cloud)
    with pytest.raises(Fatal, match="not this server's"):
        stranger.create_placement_group(REGION, "", "close", uuid4())
    stranger.delete_placement_group(REGION, "close")
    cloud.doomed["resourcePolicies.delete"] = INTERNAL_ERROR
    with pytest.raises(BackendError, match="Internal error"):
        backend.delete_placement_group(REGION, "close")
    assert cloud.placement_groups() == ["close"]
