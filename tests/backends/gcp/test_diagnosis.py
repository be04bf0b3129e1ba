import re
from pathlib import Path
from uuid import uuid4

import pytest

from backends.capabilities import DiskOrder
from backends.errors import Fatal
from backends.gcp.permissions import needed_permissions
from tests.backends.gcp.support import FAR_REGION, REGION, ZONE, launched
from tests.backends.support import KEY, make_backend


def troubles(backend):
    return {finding.subject: finding.message for finding in backend.diagnose() if not finding.is_ok}


def test_each_trouble_has_its_line_and_nothing_is_created(cloud):
    cloud.denied.add((cloud.project, "compute.instances.delete"))
    cloud.add_nat("default", REGION)
    missing = {"cpu": {"name": "lost", "user": "ann"}}
    found = troubles(make_backend(cloud, public_ips=False, os_images=missing, extra_vpcs=["typo"]))
    assert set(found) == {"permissions", "cpu image", f"network in {FAR_REGION}", "cluster network typo"}
    assert found["permissions"].endswith(": compute.instances.delete.")
    assert (cloud.operations, cloud.firewalls) == ([], {})


def test_an_unknown_project_is_named(cloud):
    backend = make_backend(cloud, project_id="nowhere")
    with pytest.raises(Fatal, match="no project nowhere"):
        backend.check()
    assert list(troubles(backend)) == ["credentials"]


def test_the_documented_permissions_are_those_checked_and_cover_every_call(cloud):
    cloud.add_nat("default", REGION)
    cloud.add_image(cloud.project, "own")
    fields = {"vm_service_account": cloud.email, "os_images": {"cpu": {"name": "own", "user": "ann"}}}
    backend = make_backend(cloud, regions=[REGION], public_ips=False, **fields)
    backend.check()
    backend.find_reservations("any")
    backend.create_placement_group(REGION, "", "close", uuid4())
    backend.delete_placement_group(REGION, "close")
    ticket, disk = launched(backend), backend.create_volume(DiskOrder(uuid4(), "data", REGION, ZONE, 10))
    backend.attach_volume(disk, cloud.vms[0].id)
    backend.detach_volume(disk, cloud.vms[0].id, force=False)
    backend.delete_volume(disk)
    backend.inventory()
    backend.terminate(ticket)
    needed = set(needed_permissions(backend.config))
    assert cloud.used_permissions <= needed

    page = (Path(__file__).parents[3] / "docs/gcp.md").read_text()
    documented = set(re.findall(r"\bcompute\.[a-zA-Z]+s\.[a-zA-Z]+", page.partition("## Permissions")[2]))
    backend.prepare_gateway(uuid4(), "door", REGION, KEY, instance_type=cloud.SMALL, is_public=False)
    assert documented == needed | set(needed_permissions(make_backend(cloud).config)) | cloud.used_permissions
