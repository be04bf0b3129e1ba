from contextlib import nullcontext
from uuid import uuid4

import pytest

from backends.capabilities import DiskOrder, DiskState
from backends.errors import BackendError, Fatal, OverQuota, Throttled
from tests.backends.gcp.support import FAR_REGION, REGION, SECOND_ZONE, ZONE, launched
from tests.backends.gcp.test_listings import row, survey
from tests.standins.clouds.gcp.operations import INTERNAL_ERROR, OVER_QUOTA, Operation


def disk_order():
    return DiskOrder(uuid4(), "data", REGION, ZONE, 50)


@pytest.fixture
def disk(backend):
    return backend.create_volume(disk_order())


@pytest.fixture
def machine_id(backend):
    return backend.find(launched(backend)).id


def now(backend, disk):
    return backend.find_volume(REGION, disk_id=disk.id)


@pytest.mark.parametrize(("failure", "error"), [(OVER_QUOTA, OverQuota), (INTERNAL_ERROR, Fatal)])
def test_a_failed_creation_is_final(cloud, backend, failure, error):
    cloud.doomed["disks.insert"], order = failure, disk_order()
    for _ in range(2):
        with pytest.raises(error, match=failure[1]):
            backend.create_volume(order)
    assert backend.find_volume(REGION, token=order.token) is None


def test_a_disk_that_shows_only_in_its_operation_is_being_created(cloud, backend):
    order = disk_order()
    path = cloud.path_of(ZONE, "disks", f"dstackd-{order.token.hex}")
    cloud.operations.append(Operation("insert", path, str(order.token), is_done=lambda: False))
    with pytest.raises(Throttled, match="still busy"):
        backend.create_volume(order)
    assert backend.find_volume(REGION, token=order.token).state is DiskState.CREATING


def test_a_failed_attachment_is_told_and_spoils_no_later_one(cloud, backend, disk, machine_id):
    cloud.doomed["instances.attachDisk"] = INTERNAL_ERROR
    with pytest.raises(BackendError, match="Internal error"):
        backend.attach_volume(disk, machine_id)
    assert now(backend, disk).devices == {}
    for _ in range(2):
        backend.attach_volume(disk, machine_id)
        assert now(backend, disk).devices == {machine_id: [cloud.vms[0].volumes[disk.id]]}
        backend.detach_volume(disk, machine_id, force=False)
        assert now(backend, disk).devices == {}


def test_a_disk_that_leaves_names_its_machine_but_no_device(cloud, backend, disk, machine_id):
    other = backend.create_volume(disk_order())
    for each in (disk, other):
        backend.attach_volume(each, machine_id)
    cloud.is_slow, cloud.doomed["instances.detachDisk"] = True, INTERNAL_ERROR
    backend.detach_volume(disk, machine_id, force=False)
    assert "Internal error" in now(backend, disk).message
    with pytest.raises(BackendError, match="Internal error"):
        backend.detach_volume(disk, machine_id, force=False)
    backend.detach_volume(disk, machine_id, force=True)
    assert (now(backend, disk).devices, cloud.count("detach")) == ({machine_id: []}, 2)
    assert now(backend, other).devices[machine_id]
    with pytest.raises(Throttled, match="still being detached"):
        backend.attach_volume(disk, machine_id)
    cloud.catch_up()
    assert now(backend, disk).devices == {}


def test_a_failed_deletion_is_told_and_tried_again(cloud, backend, disk):
    cloud.doomed["disks.delete"] = INTERNAL_ERROR
    backend.delete_volume(disk)
    with pytest.raises(BackendError, match="Internal error"):
        backend.delete_volume(disk)
    assert cloud.disks() == []


def test_somebodys_disk_is_found_in_its_region_and_never_deleted(cloud, backend):
    name = cloud.add_disk(SECOND_ZONE, 200)
    theirs = backend.find_volume(REGION, disk_id=name)
    assert (theirs.zone, theirs.size_gb) == (SECOND_ZONE, 200)
    assert backend.find_volume(FAR_REGION, disk_id=name) is None
    assert backend.find_volume(REGION, disk_id=f"../disks/{name}") is None
    with pytest.raises(Fatal, match="lacks this server's label"):
        backend.delete_volume(theirs)
    cloud.add_disk(ZONE, 10, name=name)
    with pytest.raises(Fatal, match="each have a disk"):
        backend.find_volume(REGION, disk_id=name)


@pytest.mark.parametrize(
    ("instance_type", "expected"),
    [
        ("e2-standard-2", {"pd-balanced", "pd-standard"}),
        ("n4-standard-2", {"hyperdisk-balanced"}),
        ("a3-highgpu-8g", {"pd-balanced", "hyperdisk-balanced"}),
    ],
)
def test_an_offer_takes_the_disks_that_its_machine_attaches(cloud, backend, disk, instance_type, expected):
    (listing,) = survey(backend, row(instance_type)).listings
    machine_id = backend.find(launched(backend, instance_type, gpus="H100" * ("gpu" in instance_type))).id
    registered = (cloud.add_disk(ZONE, 10, kind=kind) for kind in ("pd-standard", "hyperdisk-balanced"))
    for each in (disk, *(backend.find_volume(REGION, disk_id=it) for it in registered)):
        assert listing.offer.takes_disk(each.kind) == (each.kind in expected)
        with nullcontext() if each.kind in expected else pytest.raises(Fatal, match="cannot be used by"):
            backend.attach_volume(each, machine_id)
    assert len(cloud.vms[0].volumes) == len(expected)
