from uuid import uuid4

import pytest

from backends.capabilities import DiskOrder
from backends.errors import Fatal, Throttled
from tests.backends.aws.support import OTHER_REGION, OTHER_ZONE, REGION, ZONE, calls, launch, make_backend


def new_disk(backend, zone=ZONE):
    return backend.create_volume(DiskOrder(uuid4(), "data", REGION, zone, 730))


def devices(backend, disk):
    return backend.find_volume(REGION, disk_id=disk.id).devices


@pytest.fixture
def vm(cloud, backend):
    launch(backend)
    return cloud.vms[0]


def test_the_best_zone_is_the_one_with_the_most_types(cloud, backend):
    cloud.not_offered = {(ZONE, cloud.BIG)}
    assert backend.volume_zones(REGION) == [OTHER_ZONE, ZONE]
    with pytest.raises(Fatal, match="does not use the region 'us-west-2'"):
        backend.volume_zones(OTHER_REGION)


def test_one_order_gives_one_disk_if_reads_lag_or_the_backends_tags_change(cloud, backend):
    cloud.read_lag = 1
    order = DiskOrder(uuid4(), "data", REGION, ZONE, 730, {"team": "ml"})
    retagged = make_backend(cloud, backend.server_id, tags={"cost": "a"})
    disks = [it.create_volume(order) for it in (backend, backend, retagged)]
    assert [disk.id for disk in disks] == cloud.disks() * 3
    assert disks[0].price == pytest.approx(0.08)
    assert calls(cloud, "CreateVolume")[0].tags_for("volume")["team"] == "ml"


def test_a_volume_of_somebody_elses_is_found_by_its_exact_id_and_never_deleted(cloud, backend):
    disk = backend.find_volume(REGION, disk_id=cloud.add_disk(ZONE, 10))
    assert (disk.zone, disk.size_gb) == (ZONE, 10)
    assert [backend.find_volume(REGION, disk_id=it) for it in ("vol-*", "my disk", "vol-0abc")] == [None] * 3
    with pytest.raises(Fatal, match="does not carry this server's id"):
        backend.delete_volume(disk)
    ours = new_disk(backend)
    with pytest.raises(Fatal, match="may hold data"):
        backend.remove(backend.inventory().resources[0])
    assert cloud.disks() == [disk.id, ours.id]


def test_volumes_that_attach_at_once_get_a_device_each(cloud, backend, vm):
    first, second = new_disk(backend), new_disk(backend)
    cloud.hook("before", "attach", lambda: backend.attach_volume(first, vm.id))
    backend.attach_volume(second, vm.id)
    assert devices(backend, first) == {vm.id: (vm.volumes[first.id], "/dev/xvdf")}
    assert devices(backend, second) == {vm.id: (vm.volumes[second.id], "/dev/xvdg")}


def test_attaching_waits_for_what_passes_and_names_what_does_not(cloud, backend, vm):
    disk, far = new_disk(backend), new_disk(backend, OTHER_ZONE)
    with pytest.raises(Fatal, match="ZoneMismatch"):
        backend.attach_volume(far, vm.id)
    cloud.is_slow = True
    launch(backend)
    second = cloud.vms[1]
    with pytest.raises(Throttled):
        backend.attach_volume(disk, second.id)
    cloud.catch_up()
    backend.attach_volume(disk, vm.id)
    with pytest.raises(Fatal, match="VolumeInUse"):
        backend.attach_volume(disk, second.id)
    backend.detach_volume(disk, vm.id, force=False)
    for machine in (vm, second):
        with pytest.raises(Throttled):
            backend.attach_volume(disk, machine.id)
    cloud.end(second)
    with pytest.raises(Fatal, match="which is gone"):
        backend.attach_volume(disk, second.id)


def test_a_detach_that_hangs_ends_by_force_or_with_its_machine(cloud, backend, vm):
    forced, other = disks = new_disk(backend), new_disk(backend)
    cloud.is_slow = True
    for disk in disks:
        backend.attach_volume(disk, vm.id)
        backend.detach_volume(disk, vm.id, force=False)
        assert devices(backend, disk) == {vm.id: ()}
    backend.detach_volume(forced, vm.id, force=True)
    assert (devices(backend, forced), list(vm.volumes)) == ({}, [other.id])
    cloud.end(vm)
    backend.detach_volume(other, vm.id, force=True)
    assert (devices(backend, other), cloud.disks()) == ({}, [forced.id, other.id])
