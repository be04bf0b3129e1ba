"""What every backend must do, through its real SDK. To add one, give `STAND_INS` its stand-in."""

from dataclasses import replace
from functools import partial
from uuid import uuid4

import pytest

from backends.capabilities import (
    BalancerOrder,
    Balancers,
    DiskOrder,
    DiskState,
    Gateways,
    PlacementGroups,
    Reservations,
    Volumes,
)
from backends.catalogue import read_rows
from backends.errors import BackendError, Fatal, NoCapacity, NotAllowed, OverQuota, Throttled, Unsure
from backends.protocol import SERVER_TAG, TOKEN_TAG, Loss, MachineState, Order, ResourceKind
from backends.registry import backend_class, backend_types
from dstackd.core.ssh_keys import generate_key_pair
from fleets.models import Launch
from tests.standins.clouds.base import AFTERTHOUGHTS
from tests.support.clouds import CATALOGUE_HEADER, STAND_INS, on_every_cloud

pytestmark = on_every_cloud

KEY = generate_key_pair("dstackd").public
ERRORS = {"auth": NotAllowed, "throttled": Throttled, "fatal": Fatal, "server_error": Unsure}


def make_backend(cloud, config=None):
    loaded = backend_class(cloud.TYPE)
    return loaded(loaded.CONFIG.model_validate(config or cloud.config), uuid4())


@pytest.fixture
def backend(cloud):
    return make_backend(cloud)


def survey(backend, cloud):
    return backend.survey(read_rows("\n".join([CATALOGUE_HEADER, *cloud.catalogue()])))


def prepare(backend, cloud, instance_type=None, *, spot=False, **fields):
    """Return a ticket as it comes back from the database."""
    wanted = (instance_type or cloud.SMALL, cloud.REGIONS[0], spot)
    listing = next(
        it
        for it in survey(backend, cloud).listings
        if (it.offer.instance_type, it.offer.region, it.offer.spot) == wanted
    )
    hardware = replace(listing.offer.hardware, disk_mib=300 * 1024)
    offer = replace(listing.offer, hardware=hardware, availability_zone=cloud.zones(cloud.REGIONS[0])[0])
    stored = Launch()
    stored.ticket = backend.prepare(Order(uuid4(), "pool-0", offer, KEY, details=listing.details, **fields))
    return stored.ticket


def is_gone(machine):
    return machine is None or machine.state is MachineState.GONE


def need(backend, capability):
    assert isinstance(backend, capability), "The first backend without it must be left out of this test."


def test_every_backend_has_a_stand_in_and_signs_in(cloud, backend):
    assert set(backend_types()) == set(STAND_INS)
    assert backend.check() == make_backend(cloud).check() != ""
    assert all(finding.is_ok for finding in backend.diagnose())
    assert cloud.machines() == []


def test_wrong_credentials_regions_and_tags_name_the_cause(cloud, backend):
    stranger = make_backend(cloud, cloud.wrong_config)
    with pytest.raises(NotAllowed):
        stranger.check()
    assert not all(finding.is_ok for finding in stranger.diagnose())
    with pytest.raises(Fatal, match="xx-atlantis"):
        make_backend(cloud, cloud.config | {"regions": ["xx-atlantis-1"]}).check()
    with pytest.raises(Fatal, match="aws:Name"):
        backend.check_tags({"aws:Name": "x"})
    backend.check_tags({"team": "vision"})


def test_the_survey_lists_each_type_with_its_zones(cloud, backend):
    found = survey(backend, cloud)
    listed = {(it.offer.instance_type, it.offer.region, it.offer.spot): it.zones for it in found.listings}
    for instance_type in (cloud.SMALL, cloud.GPU, cloud.BIG):
        for region in cloud.REGIONS:
            for spot in (False, True):
                assert sorted(listed[instance_type, region, spot]) == sorted(cloud.zones(region))
    assert not found.unseen
    cloud.fail("any", "throttled", times=100)
    with pytest.raises(Throttled):
        survey(make_backend(cloud), cloud)


def test_a_machine_is_as_ordered_from_its_start_to_its_end(cloud, backend):
    cloud.is_slow = True
    ticket = prepare(backend, cloud, cloud.GPU, tags={"team": "vision", SERVER_TAG: "forged"})
    assert (backend.find(ticket), cloud.machines()) == (None, [])
    assert backend.launch(ticket).state is MachineState.STARTING
    (vm,) = cloud.machines()
    assert (vm.instance_type, vm.zone, vm.spot, vm.disk_gb) == (cloud.GPU, ticket.zone, False, 300)
    assert vm.tags.items() >= {"team": "vision", **backend.ownership_tags(ticket.token)}.items()
    assert KEY in vm.boot_script

    cloud.catch_up()
    machine = backend.find(ticket)
    assert (machine.id, machine.state) == (vm.id, MachineState.RUNNING)
    assert machine.hostname == machine.internal_address == vm.address
    assert not is_gone(backend.terminate(ticket))
    assert not is_gone(backend.terminate(ticket))
    cloud.catch_up()
    assert is_gone(backend.terminate(ticket))
    assert (cloud.machines(), backend.inventory().resources) == ([], [])


def test_one_ticket_gives_one_machine_whatever_becomes_of_the_answer(cloud, backend):
    for count, how in enumerate(AFTERTHOUGHTS, 1):
        ticket = prepare(backend, cloud)
        cloud.fail("launch", how)
        with pytest.raises(Fatal if how == "refusal_after" else Unsure):
            backend.launch(ticket)
        assert backend.find(ticket).id == backend.launch(ticket).id == cloud.vms[-1].id
        assert len(cloud.vms) == count
    backend.terminate(ticket)
    backend.launch(ticket)
    assert len(cloud.machines()) == len(AFTERTHOUGHTS) - 1


def test_each_refusal_has_its_type_and_is_not_repeated(cloud, backend):
    ticket = prepare(backend, cloud)
    for count, (how, error) in enumerate(ERRORS.items(), 1):
        cloud.fail("launch", how)
        with pytest.raises(error):
            backend.launch(ticket)
        assert cloud.count("launch") == count
    assert cloud.machines() == []


@pytest.mark.parametrize(
    ("how", "error", "loss"),
    [("no_capacity", NoCapacity, Loss.NO_CAPACITY), ("quota", OverQuota, Loss.OVER_QUOTA)],
)
def test_a_shortage_shows_at_the_launch_or_at_the_next_look(cloud, backend, how, error, loss):
    ticket = prepare(backend, cloud)
    cloud.fail("launch", how)
    try:
        backend.launch(ticket)
    except error:
        assert backend.find(ticket) is None
    else:
        assert backend.find(ticket).loss is loss
    assert cloud.machines() == []


def test_a_lost_machine_says_why(cloud, backend):
    spot = prepare(backend, cloud, spot=True)
    backend.launch(spot)
    assert cloud.vms[0].spot
    cloud.interrupt(cloud.vms[0])
    assert backend.find(spot).loss is Loss.INTERRUPTED

    cloud.is_slow = True
    doomed = prepare(backend, cloud)
    backend.launch(doomed)
    cloud.run_out_after_accepting(cloud.vms[1])
    assert backend.find(doomed).loss is Loss.NO_CAPACITY


def test_the_inventory_holds_only_what_is_this_servers(cloud, backend):
    ticket = prepare(backend, cloud, spot=True)
    machine = backend.launch(ticket)
    strangers = [
        cloud.add_machine({}),
        cloud.add_machine({SERVER_TAG: uuid4().hex, TOKEN_TAG: ticket.token.hex}),
    ]
    (resource,) = backend.inventory().resources
    assert (resource.kind, resource.id, resource.token) == (ResourceKind.MACHINE, machine.id, ticket.token)
    assert (resource.region, resource.instance_type, resource.spot) == (ticket.region, cloud.SMALL, True)
    backend.remove(resource)
    backend.remove(resource)
    backend.terminate(ticket)
    assert cloud.machines() == strangers


def test_a_volume_from_its_creation_to_its_deletion(cloud, backend):
    need(backend, Volumes)
    ticket = prepare(backend, cloud)
    machine_id, region = backend.launch(ticket).id, ticket.region
    assert sorted(backend.volume_zones(region)) == sorted(cloud.zones(region))
    order = DiskOrder(uuid4(), "data", region, ticket.zone, 50)
    cloud.fail("create_volume", "drop_after")
    with pytest.raises(Unsure):
        backend.create_volume(order)
    disk_id = backend.create_volume(order).id
    disk = backend.find_volume(region, token=order.token)
    assert (disk.id, disk.zone, disk.size_gb, disk.state) == (disk_id, ticket.zone, 50, DiskState.READY)
    assert list(cloud.disks()) == [disk_id]
    volumes = [it for it in backend.inventory().resources if it.kind is ResourceKind.VOLUME]
    assert [(it.id, it.token) for it in volumes] == [(disk_id, order.token)]

    for _ in range(2):
        backend.attach_volume(disk, machine_id)
        disk = backend.find_volume(region, disk_id=disk_id)
    assert disk.devices[machine_id]
    assert list(cloud.vms[0].volumes) == [disk_id]
    for _ in range(2):
        backend.detach_volume(disk, machine_id, force=False)
    assert backend.find_volume(region, disk_id=disk_id).devices == {}
    for _ in range(2):
        backend.delete_volume(disk)
    assert (backend.find_volume(region, disk_id=disk_id), list(cloud.disks())) == (None, [])


def test_a_placement_group_is_deleted_only_when_empty(cloud, backend):
    need(backend, PlacementGroups)
    listings = {it.offer.instance_type: it for it in survey(backend, cloud).listings if not it.offer.spot}
    assert backend.takes_placement_group(listings[cloud.BIG].offer, listings[cloud.BIG].details, None)
    token, region = uuid4(), cloud.REGIONS[0]
    name = f"dstackd-{token.hex}"
    for _ in range(2):
        backend.create_placement_group(region, name, token)
    ticket = prepare(backend, cloud, cloud.BIG, is_clustered=True, placement_group=name)
    backend.launch(ticket)
    assert backend.complete(ticket, backend.find(ticket)).hostname == cloud.vms[0].address
    assert cloud.vms[0].placement_group == name
    with pytest.raises(BackendError):
        backend.delete_placement_group(region, name)
    assert any(is_gone(backend.terminate(ticket)) for _ in range(3))
    for _ in range(2):
        backend.delete_placement_group(region, name)
    assert (list(cloud.placement_groups()), list(cloud.addresses())) == ([], [])


def test_a_reservation_is_found_and_used_up(cloud, backend):
    need(backend, Reservations)
    zone = cloud.zones(cloud.REGIONS[0])[0]
    name = cloud.add_reservation(zone, cloud.GPU, 1)
    assert list(backend.find_reservations("Nobody's reservation")) == []
    (found,) = backend.find_reservations(name)
    assert (found.region, found.zone, found.instance_type) == (cloud.REGIONS[0], zone, cloud.GPU)
    assert found.has_room
    backend.launch(prepare(backend, cloud, cloud.GPU, reservation=found))
    assert cloud.vms[0].reservation == name
    assert not backend.find_reservations(name)[0].has_room


def test_a_gateway_launches_and_ends_as_any_machine(cloud, backend):
    need(backend, Gateways)
    ticket = backend.prepare_gateway(uuid4(), "door", cloud.REGIONS[0], KEY)
    backend.launch(ticket)
    assert backend.find(ticket).hostname == cloud.vms[0].address
    assert "needs_docker=no" in cloud.vms[0].boot_script
    backend.terminate(ticket)
    assert cloud.machines() == []


def test_a_gateway_has_the_type_and_tags_that_it_asks_for(cloud, backend):
    need(backend, Gateways)
    prepare_door = partial(backend.prepare_gateway, uuid4(), "door", cloud.REGIONS[0], KEY)
    for unknown in ("z9-enormous", "*", "../images"):
        with pytest.raises(Fatal, match="no instance type"):
            prepare_door(instance_type=unknown)
    with pytest.raises(Fatal, match=SERVER_TAG):
        prepare_door(tags={SERVER_TAG: "forged"})
    ticket = prepare_door(instance_type=cloud.GPU.upper(), tags={"team": "web"})
    backend.launch(ticket)
    assert cloud.vms[0].instance_type == cloud.GPU
    assert cloud.vms[0].tags.items() >= {"team": "web", **backend.ownership_tags(ticket.token)}.items()


def test_a_balancer_leads_to_one_machine_at_a_time_and_leaves_nothing(cloud, backend):
    region = cloud.REGIONS[0]
    prepare_door = partial(backend.prepare_gateway, name="door", region=region, public_key=KEY)
    if not isinstance(backend, Balancers):
        with pytest.raises(Fatal, match="load balancer"):
            prepare_door(uuid4(), is_behind_balancer=True)
        return
    order = BalancerOrder(uuid4(), region, cloud.add_certificate(region, "example.com"), is_public=True)
    backend.check_certificate(region, order.certificate, "example.com")
    cloud.is_slow = True
    for _ in ("the first machine", "its replacement"):
        ticket = prepare_door(uuid4(), is_behind_balancer=True)
        machine = backend.launch(ticket)
        assert backend.provide_balancer(order, ticket) is None
        cloud.catch_up()
        hostname, (balancer,) = backend.provide_balancer(order, ticket), cloud.balancers()
        assert (hostname, balancer.machine_ids) == (balancer.hostname, [machine.id])
    (listed,) = [it for it in backend.inventory().resources if it.kind is ResourceKind.BALANCER]
    assert (listed.region, listed.token, listed.price > 0) == (region, order.token, True)

    assert not backend.delete_balancer(region, order.token)
    cloud.catch_up()
    assert all(backend.delete_balancer(region, order.token) for _ in range(2))
    assert cloud.balancers() == []
    assert {it.kind for it in backend.inventory().resources} == {ResourceKind.MACHINE}
