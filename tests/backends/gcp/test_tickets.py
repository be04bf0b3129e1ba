import pytest

from backends.errors import Fatal
from backends.protocol import SERVER_TAG
from backends.resources import CpuArch
from tests.backends.gcp.support import REGION, ZONE, order, sent
from tests.backends.support import make_backend
from tests.standins.clouds.gcp.wire import ROOT


def boot_disk(request):
    return request["disks"][0]["initializeParams"]


@pytest.mark.parametrize(
    ("machine", "image", "size_gb", "maintenance"),
    [
        ({}, "ubuntu-2404-lts-amd64", "20", "MIGRATE"),
        ({"spot": True}, "ubuntu-2404-lts-amd64", "20", "TERMINATE"),
        ({"instance_type": "c4a-standard-4", "arch": CpuArch.ARM}, "ubuntu-2404-lts-arm64", "20", "MIGRATE"),
        ({"instance_type": "g2-standard-4", "gpus": "L4"}, "nvidia-580", "50", "TERMINATE"),
        ({"instance_type": "a4-highgpu-8g", "gpus": "B200", "spot": True}, "nvidia-580", "50", "TERMINATE"),
    ],
)
def test_each_kind_of_machine_gets_what_fits_it(cloud, backend, machine, image, size_gb, maintenance):
    request = sent(cloud, backend, disk_gb=20, **machine)
    assert image in boot_disk(request)["sourceImage"]
    assert boot_disk(request)["diskSizeGb"] == size_gb
    assert request["scheduling"]["onHostMaintenance"] == maintenance
    assert "serviceAccounts" not in request


def test_n1_is_given_its_gpus(cloud, backend):
    assert sent(cloud, backend, "n1-standard-4", gpus="T4 T4")["guestAccelerators"] == [
        {"acceleratorType": f"zones/{ZONE}/acceleratorTypes/nvidia-tesla-t4", "acceleratorCount": 2}
    ]


def test_labels_account_and_sign_in(cloud):
    backend = make_backend(cloud, tags={"team": "all", "site": "hq"}, vm_service_account=cloud.email)
    request = sent(cloud, backend, name="9_Lives " * 9, tags={"team": "vision", SERVER_TAG: "forged"})
    assert request["name"].startswith("lives-9-lives")
    assert (
        request["labels"].items()
        > {"team": "vision", "site": "hq", SERVER_TAG: backend.server_id.hex}.items()
    )
    assert boot_disk(request)["labels"] == request["labels"]
    assert request["serviceAccounts"][0]["email"] == cloud.email
    metadata = {item["key"]: item["value"] for item in request["metadata"]["items"]}
    assert "user=dstackd\n" in metadata.pop("startup-script")
    assert metadata == {"enable-oslogin": "FALSE", "block-project-ssh-keys": "TRUE"}


def test_a_retired_family_names_the_way_out(cloud, backend):
    for image in cloud.images.values():
        if "nvidia" in image["family"]:
            image["deprecated"] = {"state": "DEPRECATED"}
    with pytest.raises(Fatal, match=r"retired the image family common-.*`os_images\.nvidia`"):
        backend.prepare(order(cloud.GPU, gpus="L4"))
    assert backend.check()
    assert [it.subject for it in backend.diagnose() if not it.is_ok] == ["nvidia image"]


def test_own_images_go_by_name_or_by_family(cloud):
    plain, cuda = cloud.add_image(cloud.project, "plain"), cloud.add_image("shelf", "cuda")
    own = {
        "cpu": {"name": "plain-v1", "user": "ann"},
        "nvidia": {"name": "cuda", "owner": "shelf", "user": "bo"},
    }
    backend = make_backend(cloud, os_images=own)
    assert boot_disk(sent(cloud, backend))["sourceImage"] == plain
    assert boot_disk(sent(cloud, backend, cloud.GPU, gpus="L4"))["sourceImage"] == cuda
    assert backend.prepare(order()).user == "ann"
    with pytest.raises(Fatal, match="is for x86, and this machine is arm"):
        backend.prepare(order("c4a-standard-4", arch=CpuArch.ARM))
    cloud.images[plain]["deprecated"] = {"state": "OBSOLETE"}
    with pytest.raises(Fatal, match="plain-v1 has been retired"):
        backend.check()
    del cloud.images[plain]
    with pytest.raises(Fatal, match="no image or family plain-v1"):
        backend.check()


def test_a_shared_calendar_reservation_is_matched_in_every_part(cloud, backend):
    policy = f"projects/owner/regions/{REGION}/resourcePolicies/theirs"
    cloud.policies[policy] = {}
    name = cloud.add_reservation(
        ZONE,
        "a4-highgpu-8g",
        2,
        project="owner",
        machine={"localSsds": [{"diskSizeGb": "375", "interface": "NVME"}] * 2, "minCpuPlatform": "Intel"},
        deploymentType="DENSE",
        resourcePolicies={"any key": ROOT + policy},
    )
    (found,) = backend.find_reservations(name)
    wanted = order("a4-highgpu-8g", gpus="B200")
    assert not backend.fabrics_of(wanted.offer, {}, found)
    request = sent(cloud, backend, "a4-highgpu-8g", gpus="B200", reservation=found)
    assert request["scheduling"]["provisioningModel"] == "RESERVATION_BOUND"
    assert (cloud.vms[0].reservation, cloud.vms[0].placement_group) == (name, "theirs")


def test_only_reservations_that_can_be_targeted_are_found(cloud, backend):
    names = [
        cloud.add_reservation(ZONE, cloud.GPU, 1, status="CREATING"),
        cloud.add_reservation(ZONE, cloud.GPU, 1, specificReservationRequired=False),
        "projects/nobody/reservations/a",
        'a" OR name != "',
    ]
    assert [backend.find_reservations(name) for name in names] == [[]] * 4


def test_a_reservation_of_other_gpus_says_which(cloud, backend):
    gpus = [{"acceleratorType": "nvidia-tesla-t4", "acceleratorCount": 2}]
    name = cloud.add_reservation(ZONE, "n1-standard-4", 1, machine={"guestAccelerators": gpus})
    (found,) = backend.find_reservations(name)
    with pytest.raises(Fatal, match="have 2 nvidia-tesla-t4"):
        backend.prepare(order("n1-standard-4", gpus="T4", reservation=found))
    assert sent(cloud, backend, "n1-standard-4", gpus="T4 T4", reservation=found)["reservationAffinity"]
