import pytest

from backends.errors import Fatal
from backends.protocol import Loss, MachineState, ResourceKind
from tests.backends.nebius.support import FAR_REGION, REGION, launched, listings, make_backend


@pytest.fixture
def small(cloud, backend):
    return listings(backend, cloud.catalogue())[cloud.SMALL, False]


@pytest.fixture
def wire(cloud):
    from tests.standins.clouds.nebius import wire

    return wire


def test_a_new_instance_that_shows_as_stopped_is_not_taken_for_preempted(cloud, backend):
    cloud.is_slow = True
    ticket = launched(backend, listings(backend, cloud.catalogue())[cloud.SMALL, True])
    assert backend.find(ticket).state is MachineState.STARTING
    assert not backend.inventory().resources[0].is_stopped
    cloud.hook("after", "find", cloud.catch_up)  # Between the instance and its operations.
    assert backend.find(ticket).state is MachineState.RUNNING

    cloud.interrupt(cloud.vms[0])
    assert (backend.find(ticket).loss, backend.inventory().resources[0].is_stopped) == (
        Loss.INTERRUPTED,
        True,
    )
    assert backend.terminate(ticket).state is MachineState.LEAVING
    cloud.catch_up()
    assert (backend.terminate(ticket).state, cloud.machines(), cloud.leftovers()) == (
        MachineState.GONE,
        [],
        [],
    )


def test_a_creation_that_fails_later_says_why_and_leaves_nothing(cloud, backend, small, wire):
    cases = [
        (wire.no_capacity(), "stopped", Loss.NO_CAPACITY, "Not enough resources. VM schedule timeout."),
        (wire.Refusal("RESOURCE_EXHAUSTED", "Sold out"), "stopped", Loss.NO_CAPACITY, "Sold out."),
        (wire.Refusal("INTERNAL", "Host failure"), "stopped", None, "Host failure."),
        (wire.over_quota("compute.disk.count", 2, 3), "gone", Loss.OVER_QUOTA, "compute.disk.count is 2"),
    ]
    for refusal, state, loss, words in cases:
        cloud.is_slow = True
        ticket = launched(backend, small)
        assert backend.terminate(ticket).state is MachineState.STARTING  # Nebius refuses for now.
        cloud.store.finish(cloud.vms[-1].id, refusal)
        cloud.end(cloud.vms[-1], state)
        for machine in (backend.find(ticket), backend.launch(ticket)):
            assert (machine.id, machine.loss, words in machine.message) == (cloud.vms[-1].id, loss, True)
        cloud.is_slow = False
        assert any(backend.terminate(ticket).state is MachineState.GONE for _ in range(2))
        assert (cloud.machines(), cloud.leftovers()) == ([], [])


def test_the_name_stands_in_for_a_key_that_is_forgotten(cloud, backend, small):
    ticket = launched(backend, small, name="9 Très_long " * 9)
    cloud.keys.clear()
    assert [backend.launch(ticket).id] == [vm.id for vm in cloud.vms]
    assert cloud.vms[0].name == f"tr-s-long-9-tr-s-long-9-t-{ticket.token.hex}"


def test_a_machine_that_was_renamed_is_still_found_and_deleted(cloud, backend, small):
    ticket = launched(backend, small)
    cloud.store.get("Instance", cloud.vms[0].id)["metadata"]["name"] = "my-trainer"
    assert backend.find(ticket).state is MachineState.RUNNING
    assert backend.terminate(ticket).state is MachineState.LEAVING
    assert (cloud.machines(), cloud.leftovers()) == ([], [])


def test_a_machine_that_cannot_be_read_yet_is_known_by_its_operation(cloud, backend, small):
    cloud.is_slow = True
    ticket = launched(backend, small)
    cloud.store.of["Instance"].clear()
    assert [backend.find(ticket).state, backend.terminate(ticket).state] == [MachineState.STARTING] * 2
    assert [disk["status"]["state"] for disk in cloud.store.of["Disk"].values()] == ["READY"]


def test_a_machine_is_followed_to_its_end_without_its_operations(cloud, backend, small, wire, monkeypatch):
    serve, refusal = cloud.serve, wire.denied("operations")
    monkeypatch.setattr(cloud, "serve", lambda call: refusal if "Operation" in call.name else serve(call))
    ticket = launched(backend, small)
    cloud.interrupt(cloud.vms[0])
    assert backend.find(ticket).state is MachineState.STOPPED
    backend.terminate(ticket)
    assert (backend.terminate(ticket), cloud.machines()) == (None, [])


def test_a_deletion_that_fails_says_why_and_is_sent_again(cloud, backend, small, wire):
    ticket = launched(backend, small)
    cloud.deletion_failure = wire.Refusal("FAILED_PRECONDITION", "The disk is locked")
    backend.terminate(ticket)
    cloud.deletion_failure = None
    with pytest.raises(Fatal, match="The disk is locked"):
        backend.terminate(ticket)
    assert (backend.terminate(ticket).state, cloud.machines()) == (MachineState.GONE, [])


def test_a_boot_disk_that_outlasts_its_machine_is_listed_and_deleted(cloud, backend, small):
    ticket = launched(backend, small)
    (disk,) = cloud.store.of["Disk"].values()
    del disk["status"]["managed_by"]
    cloud.end(cloud.vms[0])
    (listed,) = backend.inventory().resources
    assert (listed.kind, listed.token, round(listed.price, 3)) == (ResourceKind.VOLUME, ticket.token, 0.01)
    with pytest.raises(Fatal, match="only machines"):
        backend.remove(listed)
    assert backend.terminate(ticket).state is MachineState.LEAVING
    assert (backend.terminate(ticket), cloud.leftovers()) == (None, [])


def test_the_inventory_covers_every_project_that_may_have_been_used(cloud, backend, small):
    ticket = launched(backend, small)
    tags = backend.ownership_tags(ticket.token)
    cloud.add_machine(tags, cloud.add_project(REGION, "earlier"))
    cloud.roles[cloud.add_project(REGION, "private")] = cloud.roles[cloud.projects[FAR_REGION]] = None
    inventory = make_backend(cloud).inventory()
    assert [it.id for it in inventory.resources] == [vm.id for vm in cloud.vms]
    assert list(inventory.unseen) == [FAR_REGION]

    cloud.store.get("Instance", cloud.vms[0].id)["metadata"]["labels"] = {}  # Its owner has taken it over.
    backend.remove(inventory.resources[0])
    assert (backend.find(ticket), backend.terminate(ticket), len(cloud.machines())) == (None, None, 2)
