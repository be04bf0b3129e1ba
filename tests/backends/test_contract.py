"""What every backend must do, through its real SDK. To add one, put it in `STAND_INS` and `HAS`."""

from functools import partial
from uuid import uuid4

import pytest

from backends.boot import BAD_IMAGE_STATUS, CONTAINER_USER
from backends.capabilities import (
    AttachedVolumes,
    BalancerOrder,
    Balancers,
    ComputeGroups,
    DiskOrder,
    DiskState,
    Gateways,
    PlacementGroups,
    Reservations,
    Volumes,
)
from backends.errors import BackendError, Fatal, NoCapacity, NotAllowed, OverQuota, Throttled, Unsure
from backends.protocol import (
    SERVER_TAG,
    TOKEN_TAG,
    Container,
    Loss,
    MachineState,
    ResourceKind,
)
from backends.registry import backend_types
from tests.backends.support import (
    IMAGE,
    KEY,
    LOGIN,
    billed,
    end,
    is_gone,
    listing_of,
    make_backend,
    prepare,
    survey,
)
from tests.standins.clouds.base import AFTERTHOUGHTS
from tests.support.clouds import (
    STAND_INS,
    has,
    on_clouds_with,
    on_clouds_without,
    on_every_backend,
)

ERRORS = {"auth": NotAllowed, "throttled": Throttled, "fatal": Fatal, "server_error": Unsure}
CAPABILITIES = {
    "attached_volumes": AttachedVolumes,
    "placement_groups": PlacementGroups,
    "compute_groups": ComputeGroups,
    "reservations": Reservations,
    "gateways": Gateways,
}


@on_every_backend
def test_every_backend_has_a_stand_in_and_signs_in(cloud, backend):
    assert set(backend_types()) == set(STAND_INS)
    assert backend.check() == make_backend(cloud).check() != ""
    assert all(finding.is_ok for finding in backend.diagnose())
    assert cloud.machines() == []

    assert has(cloud, "idempotency_key") == backend.HAS_IDEMPOTENCY_KEY
    assert backend.HAS_IDEMPOTENCY_KEY or backend.READ_LAG
    for feature, capability in CAPABILITIES.items():
        assert has(cloud, feature) == isinstance(backend, capability), feature
    assert isinstance(backend, Volumes) == (has(cloud, "attached_volumes") or has(cloud, "mounted_volumes"))


@on_every_backend
def test_wrong_credentials_regions_and_tags_name_the_cause(cloud, backend):
    stranger = make_backend(cloud, cloud.wrong_config)
    with pytest.raises(NotAllowed):
        stranger.check()
    assert not all(finding.is_ok for finding in stranger.diagnose())
    if has(cloud, "known_regions"):
        with pytest.raises(Fatal, match="xx-atlantis"):
            make_backend(cloud, cloud.lost_config).check()
    if has(cloud, "tags"):
        with pytest.raises(Fatal, match="aws:Name"):
            backend.check_tags({"aws:Name": "x"})
    backend.check_tags({"team": "vision"})


@on_every_backend
def test_the_survey_lists_each_type_with_its_zones(cloud, backend):
    found = survey(backend, cloud)
    listed = {(it.offer.instance_type, it.offer.region, it.offer.spot): it.zones for it in found.listings}
    for instance_type in (cloud.SMALL, cloud.GPU, cloud.BIG):
        for region in cloud.REGIONS if has(cloud, "instance_types") else cloud.REGIONS[:1]:
            for spot in {False, has(cloud, "spot")}:
                assert sorted(listed[instance_type, region, spot]) == sorted(cloud.zones(region))
    assert {it.offer.is_container for it in found.listings} == {has(cloud, "containers")}
    assert bool(cloud.zones(cloud.REGIONS[0])) == has(cloud, "zones")
    assert not found.unseen
    cloud.fail("any", "throttled", times=100)
    with pytest.raises(Throttled):
        survey(make_backend(cloud), cloud)


@on_every_backend
def test_a_machine_is_as_ordered_from_its_start_to_its_end(cloud, backend):
    cloud.is_slow = True
    ticket = prepare(backend, cloud, cloud.GPU, tags={"team": "vision", SERVER_TAG: "forged"})
    assert (backend.find(ticket), cloud.machines()) == (None, [])
    assert backend.launch(ticket).state is MachineState.STARTING
    (vm,) = cloud.machines()
    assert (vm.instance_type, vm.region, vm.zone, vm.spot) == (cloud.GPU, ticket.region, ticket.zone, False)
    assert vm.disk_gb == 300 or not listing_of(backend, cloud, cloud.GPU).disk_range_gb
    if has(cloud, "tags"):
        assert vm.tags.items() >= {"team": "vision", **backend.ownership_tags(ticket.token)}.items()
    else:
        assert backend.token_in(vm.name) == ticket.token
    assert KEY in vm.boot_script

    cloud.catch_up()
    machine = backend.find(ticket)
    assert (machine.id, machine.state) == (vm.id, MachineState.RUNNING)
    machine = machine if machine.hostname else backend.complete(ticket, machine)
    assert (machine.hostname, machine.port) == (vm.address, vm.port)
    assert machine.internal_address == vm.address or has(cloud, "containers")
    for _ in range(2):
        assert not (is_gone(backend.terminate(ticket)) and billed(cloud))
    cloud.catch_up()
    end(backend, cloud, ticket)
    assert (billed(cloud), list(backend.inventory().resources)) == ([], [])


@on_clouds_with("idempotency_key")
def test_one_ticket_gives_one_machine_whatever_becomes_of_the_answer(cloud, backend):
    for count, how in enumerate(AFTERTHOUGHTS, 1):
        ticket = prepare(backend, cloud)
        cloud.fail("launch", how)
        with pytest.raises(Fatal if how == "refusal_after" else Unsure):
            backend.launch(ticket)
        assert backend.find(ticket).id == backend.launch(ticket).id == cloud.vms[-1].id
        assert len(cloud.vms) == count
    if has(cloud, "lasting_key"):
        backend.terminate(ticket)
        backend.launch(ticket)
        assert len(cloud.machines()) == len(AFTERTHOUGHTS) - 1


@on_clouds_without("idempotency_key")
def test_a_machine_is_found_by_its_name_whatever_becomes_of_the_answer(cloud, backend):
    for count, how in enumerate(AFTERTHOUGHTS, 1):
        ticket = prepare(backend, cloud)
        cloud.fail("launch", how)
        with pytest.raises(BackendError if how == "refusal_after" else Unsure):
            backend.launch(ticket)
        assert (backend.find(ticket).id, len(cloud.vms)) == (cloud.vms[-1].id, count)


@on_clouds_without("idempotency_key")
def test_of_machines_that_bear_one_name_the_first_is_found_and_all_are_ended(cloud, backend):
    ticket = prepare(backend, cloud)
    first = backend.launch(ticket)
    twin = cloud.add_machine(backend.ownership_tags(ticket.token))
    assert backend.find(ticket).id == first.id
    listed = {it.id: it for it in backend.inventory().resources if it.token == ticket.token}
    assert set(listed) == {first.id, twin.id}
    backend.remove(listed[twin.id])
    assert [vm.id for vm in cloud.machines()] == [first.id]
    cloud.add_machine(backend.ownership_tags(ticket.token))
    end(backend, cloud, ticket)
    assert billed(cloud) == []


@on_every_backend
def test_each_refusal_has_its_type_and_is_not_repeated(cloud, backend):
    ticket = prepare(backend, cloud)
    for count, (how, error) in enumerate(ERRORS.items(), 1):
        cloud.fail("launch", how)
        with pytest.raises(error):
            backend.launch(ticket)
        assert cloud.count("launch") == count
    assert cloud.machines() == []


@on_every_backend
def test_a_shortage_shows_at_the_launch_or_at_the_next_look(cloud, backend):
    shortages = [("no_capacity", NoCapacity, Loss.NO_CAPACITY), ("quota", OverQuota, Loss.OVER_QUOTA)]
    for how, error, loss in shortages:
        ticket = prepare(backend, cloud)
        cloud.fail("launch", how)
        try:
            backend.launch(ticket)
        except error:
            assert backend.find(ticket) is None
        else:
            assert backend.find(ticket).loss is loss
        end(backend, cloud, ticket)
        assert billed(cloud) == []


@on_clouds_with("spot")
def test_a_spot_machine_that_is_taken_back_says_so(cloud, backend):
    ticket = prepare(backend, cloud, spot=True)
    backend.launch(ticket)
    assert cloud.vms[0].spot
    cloud.interrupt(cloud.vms[0])
    assert backend.find(ticket).loss is Loss.INTERRUPTED
    end(backend, cloud, ticket)
    assert billed(cloud) == []


@on_clouds_with("late_shortages")
def test_a_machine_that_finds_no_capacity_after_all_says_so(cloud, backend):
    cloud.is_slow = True
    ticket = prepare(backend, cloud)
    backend.launch(ticket)
    cloud.run_out_after_accepting(cloud.vms[0])
    assert backend.find(ticket).loss is Loss.NO_CAPACITY


@on_every_backend
def test_the_inventory_holds_only_what_is_this_servers(cloud, backend):
    spot = has(cloud, "spot")
    ticket = prepare(backend, cloud, spot=spot)
    machine = backend.launch(ticket)
    strangers = [
        cloud.add_machine({}),
        cloud.add_machine({SERVER_TAG: uuid4().hex, TOKEN_TAG: ticket.token.hex}),
    ]
    (resource,) = backend.inventory().resources
    assert (resource.kind, resource.id, resource.token) == (ResourceKind.MACHINE, machine.id, ticket.token)
    assert (resource.region, resource.spot) == (ticket.region, spot)
    assert resource.instance_type == cloud.SMALL if has(cloud, "instance_types") else resource.price > 0
    backend.remove(resource)
    backend.remove(resource)
    backend.terminate(ticket)
    assert cloud.machines() == strangers


@on_clouds_with("containers")
def test_a_container_has_its_image_and_login_and_leaves_neither_behind(cloud, backend):
    ticket = prepare(backend, cloud, container=Container(IMAGE, LOGIN))
    assert (ticket.user, billed(cloud)) == (CONTAINER_USER, [])
    backend.launch(ticket)
    (vm,) = cloud.machines()
    assert (vm.image, vm.login) == (IMAGE, (LOGIN.username, LOGIN.password))
    end(backend, cloud, ticket)
    assert billed(cloud) == []

    refused = prepare(backend, cloud, container=Container(IMAGE, LOGIN))
    cloud.fail("launch", "fatal")
    with pytest.raises(Fatal):
        backend.launch(refused)
    end(backend, cloud, refused)
    assert billed(cloud) == []


@on_clouds_with("pull_errors")
def test_an_image_that_cannot_be_pulled_is_named(cloud, backend):
    ticket = prepare(backend, cloud, container=Container("team/missing:1"))
    backend.launch(ticket)
    machine = backend.find(ticket)
    assert (machine.state, machine.loss) == (MachineState.STOPPED, Loss.BAD_IMAGE)
    assert "team/missing:1" in machine.message


@on_clouds_with("containers")
def test_a_container_whose_script_gives_up_says_why(cloud, backend):
    ticket = prepare(backend, cloud)
    backend.launch(ticket)
    cloud.hosts.endings[cloud.vms[0].id] = (
        BAD_IMAGE_STATUS,
        "apt: not found\ndstackd: The image has no sshd.\n",
    )
    machine = backend.find(ticket)
    assert (machine.state, machine.loss) == (MachineState.STOPPED, Loss.BAD_IMAGE)
    assert "The image has no sshd." in machine.message
    end(backend, cloud, ticket)
    assert billed(cloud) == []


@on_clouds_with("compute_groups")
def test_a_compute_group_is_one_machine_that_has_members(cloud, backend):
    ticket = prepare(backend, cloud, cloud.BIG, group_size=2, is_clustered=True)
    assert (backend.find(ticket), list(backend.find_members(ticket))) == (None, [])
    cloud.fail("launch", "drop_after")
    with pytest.raises(Unsure):
        backend.launch(ticket)
    group, vms = backend.find(ticket), sorted(cloud.machines(), key=lambda vm: vm.rank)
    assert [(vm.group, vm.rank) for vm in vms] == [(group.id, 0), (group.id, 1)]
    members = backend.find_members(ticket)
    assert [(it.id, it.state, it.hostname, it.port) for it in members] == [
        (vm.id, MachineState.RUNNING, vm.address, vm.port) for vm in vms
    ]
    assert len({it.internal_address for it in members} - {None}) == 2
    (listed,) = backend.inventory().resources
    assert (listed.kind, listed.id, listed.token) == (ResourceKind.MACHINE, group.id, ticket.token)
    end(backend, cloud, ticket)
    assert billed(cloud) == []

    backend.launch(prepare(backend, cloud, cloud.BIG, group_size=2, is_clustered=True))
    (listed,) = backend.inventory().resources
    for _ in range(2):
        backend.remove(listed)
    assert billed(cloud) == []


@on_clouds_with("attached_volumes")
def test_a_volume_from_its_creation_to_its_deletion(cloud, backend):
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


@on_clouds_with("mounted_volumes")
def test_a_volume_is_mounted_as_its_container_is_made_and_outlives_it(cloud, backend):
    region = backend.volume_region(cloud.REGIONS[0])
    assert (region, list(backend.volume_zones(region))) == (cloud.REGIONS[0], [""])
    order = DiskOrder(uuid4(), "data", region, "", 50)
    cloud.fail("create_volume", "drop_after")
    with pytest.raises(Unsure):
        backend.create_volume(order)
    disk = backend.find_volume(region, token=order.token)
    assert (disk.region, disk.size_gb, disk.state) == (region, 50, DiskState.READY)
    assert backend.create_volume(order).id == disk.id
    assert [(it.kind, it.id, it.token) for it in backend.inventory().resources] == [
        (ResourceKind.VOLUME, disk.id, order.token)
    ]

    ticket = prepare(backend, cloud, container=Container(IMAGE, volumes={"/data": disk.id}))
    backend.launch(ticket)
    assert cloud.vms[0].volumes == {disk.id: "/data"}
    end(backend, cloud, ticket)
    assert list(cloud.disks()) == [disk.id]
    for _ in range(2):
        backend.delete_volume(disk)
    assert (backend.find_volume(region, disk_id=disk.id), list(cloud.disks())) == (None, [])


@on_clouds_with("placement_groups")
def test_a_placement_group_is_deleted_only_when_empty(cloud, backend):
    big = listing_of(backend, cloud, cloud.BIG)
    fabric, *_ = backend.fabrics_of(big.offer, big.details, None)
    token, region = uuid4(), cloud.REGIONS[0]
    name = f"dstackd-{token.hex}"
    for _ in range(2):
        backend.create_placement_group(region, fabric, name, token)
    ticket = prepare(backend, cloud, cloud.BIG, is_clustered=True, placement_group=name)
    backend.launch(ticket)
    assert backend.complete(ticket, backend.find(ticket)).hostname == cloud.vms[0].address
    assert cloud.vms[0].placement_group == name
    with pytest.raises(BackendError):
        backend.delete_placement_group(region, name)
    end(backend, cloud, ticket)
    for _ in range(2):
        backend.delete_placement_group(region, name)
    assert (list(cloud.placement_groups()), list(cloud.addresses())) == ([], [])


@on_clouds_with("reservations")
def test_a_reservation_is_found_and_used_up(cloud, backend):
    zone = cloud.zones(cloud.REGIONS[0])[0]
    name = cloud.add_reservation(zone, cloud.GPU, 1)
    assert list(backend.find_reservations("Nobody's reservation")) == []
    (found,) = backend.find_reservations(name)
    assert (found.region, found.zone, found.instance_type) == (cloud.REGIONS[0], zone, cloud.GPU)
    assert found.has_room
    backend.launch(prepare(backend, cloud, cloud.GPU, reservation=found))
    assert cloud.vms[0].reservation == name
    assert not backend.find_reservations(name)[0].has_room


@on_clouds_with("gateways")
def test_a_gateway_launches_and_ends_as_any_machine(cloud, backend):
    ticket = backend.prepare_gateway(uuid4(), "door", cloud.REGIONS[0], KEY)
    backend.launch(ticket)
    assert backend.find(ticket).hostname == cloud.vms[0].address
    assert "needs_docker=no" in cloud.vms[0].boot_script
    backend.terminate(ticket)
    assert cloud.machines() == []


@on_clouds_with("gateways")
def test_a_gateway_has_the_type_and_tags_that_it_asks_for(cloud, backend):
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


@on_clouds_with("gateways")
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
