from dataclasses import replace
from uuid import uuid4

import pytest

from backends.capabilities import DiskOrder
from backends.errors import Fatal, NoBalance, NoCapacity, NotAllowed, OverQuota
from backends.protocol import Loss, MachineState
from tests.backends.runpod.support import AMD, BIG, FAR_REGION, GPU, REGION, SMALL, launched, order
from tests.backends.support import make_backend

STARTING, RUNNING, STOPPED = MachineState.STARTING, MachineState.RUNNING, MachineState.STOPPED


def test_each_offer_is_placed_where_it_says_and_the_audit_sees_it_there(cloud):
    regions = [*cloud.REGIONS, "NL", "COMMUNITY"]
    backend = make_backend(cloud, regions=regions, community_cloud=True)
    cloud.is_slow, cloud.page_size = True, 2
    cases = [
        (SMALL, FAR_REGION, "SECURE", [FAR_REGION], 0.08),
        (AMD, REGION, "SECURE", [REGION], 3.5),
        (BIG, REGION, "SECURE", [REGION], 24),
        (GPU, "NL", "COMMUNITY", ["EU-NL-7"], 0.2),
        (GPU, "COMMUNITY", "COMMUNITY", [], 0.2),
    ]
    tickets = [launched(backend, instance_type, region) for instance_type, region, *_ in cases]
    listed = {it.token: it for it in backend.inventory().resources}
    seen = [(listed[it.token], cloud.pods[backend.find(it).id].asked) for it in tickets]
    assert [(it.instance_type, it.region, to.cloud, to.data_center_ids, it.price) for it, to in seen] == cases
    gpu = seen[2][1].gpu
    assert (gpu.count, gpu.min_vcpu_count_per_gpu, gpu.min_ram_per_gpu) == (8, 20, 125)
    assert gpu.min_cuda_version == "12.8"
    assert "unset RUNPOD_API_KEY" in cloud.vms[0].boot_script

    cloud.sold_out.add(("NL", GPU))
    with pytest.raises(NoCapacity, match="no data centre in NL"):
        launched(backend, GPU, "NL")


def test_a_refusal_is_told_from_others_of_the_same_status(cloud, backend):
    ticket = backend.prepare(order(backend, GPU))
    for name, value, error, words in [
        ("sold_out", {(REGION, GPU)}, NoCapacity, "no longer any instances"),
        ("KINDS", {}, Fatal, "400: unknown GPU type"),
        ("closed_pools", {GPU}, OverQuota, "this pool"),
        ("denied", {"pods:write"}, NotAllowed, "pods:write"),
        ("balance", 0, NoBalance, "Add credit"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cloud, name, value)
            with pytest.raises(error, match=words):
                backend.launch(ticket)
    with pytest.raises(Fatal, match=r"422: .* disk: Input should be greater"):
        backend.launch(replace(ticket, request=ticket.request | {"body": {"disk": 0}}))
    assert cloud.machines() == []


def test_the_log_tells_a_bad_image_from_a_bad_moment(cloud, backend):
    ticket = launched(backend)
    (pod,) = cloud.pods.values()
    pull, start = "error pulling image: Error response from daemon:", "error starting container:"
    for pod.status, line, state, loss in [
        ("STARTING", f"{pull} manifest unknown", STOPPED, Loss.BAD_IMAGE),
        ("ERROR", f"{pull} unauthorized: incorrect username or password", STOPPED, Loss.BAD_IMAGE),
        ("STARTING", f"{start} {'failed: ' * 60} stat /bin/sh: no such file", STOPPED, Loss.BAD_IMAGE),
        ("STARTING", f"{pull} toomanyrequests", STARTING, None),
        ("ERROR", f"{start} nvidia-container-cli: device error", STOPPED, None),
    ]:
        pod.log = [("system", line), ("system", "create container")]
        machine = backend.find(ticket)
        assert (machine.state, machine.loss, machine.message.endswith(line[-30:])) == (state, loss, True)

    pod.status, pod.log = None, [("system", f"{pull} unauthorized")]  # A later pull has worked.
    assert (backend.find(ticket).state, backend.find(ticket).message) == (RUNNING, "")
    for how in ("auth", "throttled", "server_error", "drop_after"):
        cloud.fail("other", how)
        assert backend.find(ticket).state is RUNNING


def test_a_pod_that_will_never_be_reached_says_why(cloud):
    backend = make_backend(cloud, regions=None, community_cloud=True)
    ticket = launched(backend, GPU, "COMMUNITY")
    (pod,) = cloud.pods.values()
    pod.has_public_port = False
    assert backend.find(ticket).state is STARTING
    pod.uptime = 600
    assert (backend.find(ticket).state, backend.find(ticket).loss) == (STOPPED, Loss.NO_CAPACITY)

    cloud.end(pod.vm, "stopped")
    assert (backend.find(ticket).state, backend.find(ticket).loss) == (STOPPED, None)
    assert [(it.is_stopped, it.price) for it in backend.inventory().resources] == [(True, None)]
    cloud.balance = 0
    assert backend.find(ticket).loss is Loss.OVER_QUOTA
    pod.status = "TERMINATED"
    assert (backend.find(ticket), backend.inventory().resources) == (None, [])


def test_a_cluster_gives_its_members_only_once_they_are_ranked_and_connected(cloud, backend):
    cloud.is_slow, cloud.has_overlay = True, False
    ticket = launched(backend, BIG, size=3)
    assert (backend.find(ticket).state, backend.find_members(ticket)) == (STARTING, [])
    assert [(it.region, it.price) for it in backend.inventory().resources] == [(REGION, 90)]
    cloud.catch_up()
    assert [(it.id, it.hostname) for it in backend.find_members(ticket)] == [
        (vm.id, None) for vm in cloud.vms
    ]
    cloud.has_overlay = True
    cloud.end(cloud.vms[1])
    cloud.end(cloud.vms[2], "stopped")
    assert [it.state for it in backend.find_members(ticket)] == [RUNNING, MachineState.GONE, STOPPED]
    cloud.exit(cloud.vms[0], 86, "dstackd: The image has no sshd.")
    assert backend.find_members(ticket)[0].loss is Loss.BAD_IMAGE

    for vm in cloud.vms:
        cloud.end(vm)
    (husk,) = backend.inventory().resources
    backend.remove(husk)
    assert cloud.leftovers() == []


def test_volumes_are_held_to_runpods_limits_before_anything_is_made(cloud, backend):
    assert [backend.volume_zones(it) for it in (REGION, cloud.OTHER_REGION, "NL")] == [[""], [], []]
    for size_gb in (9, 4097):
        with pytest.raises(Fatal, match="10 to 4,096 GB"):
            backend.create_volume(DiskOrder(uuid4(), "data", REGION, "", size_gb))
    cloud.page_size = 2
    mounts = {f"/data/{number}": cloud.add_disk(REGION, 2000) for number in range(5)}
    disk = backend.find_volume(backend.volume_region(REGION.lower()), disk_id=mounts["/data/0"])
    assert (disk.is_shared, disk.price) == (True, pytest.approx(120 / 730))
    assert backend.find_volume(FAR_REGION, disk_id=disk.id) is None
    assert backend.inventory().resources == []

    with pytest.raises(Fatal, match="at most 4"):
        launched(backend, volumes=mounts)
    mounts.popitem()
    with pytest.raises(Fatal, match="at most 1"):
        launched(backend, BIG, size=2, volumes=mounts)
    launched(backend, volumes=mounts)
    launched(backend, BIG, size=2, volumes={"/shared": disk.id})
    assert [vm.volumes[disk.id] for vm in cloud.vms] == ["/data/0", "/shared", "/shared"]
