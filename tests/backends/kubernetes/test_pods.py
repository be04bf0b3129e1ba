from uuid import uuid4

import pytest

from backends.boot import container_script
from backends.capabilities import DiskOrder, DiskState
from backends.errors import Fatal, OverQuota, Unsure
from backends.protocol import Container, Limits, Loss, MachineState
from tests.backends.support import IMAGE, KEY, LOGIN, billed, end, make_backend, prepare
from tests.support.waiting import wait_until


def test_a_pod_has_all_that_its_job_asks_for(cloud, backend, east):
    options = {"storage_class_name": "nfs", "access_modes": ["ReadWriteMany"]}
    disk = backend.create_volume(DiskOrder(uuid4(), "data", "east", "", 20, options=options))
    assert disk.is_shared
    assert east.call("GET", f"persistentvolumeclaims/{disk.id}")["spec"]["storageClassName"] == "nfs"
    container = Container(
        IMAGE,
        is_privileged=True,
        shm_mib=512,
        volumes={"/data": disk.id, "/same": disk.id},
        read_only_paths=["/same"],
        host_paths={"/cache": "/mnt/cache"},
        limits=Limits(cpus=4, disk_mib=1),
    )
    backend.launch(prepare(backend, cloud, cloud.BIG, container=container))
    backend.launch(prepare(backend, cloud))
    spec, plain = (cloud.pod(vm)["spec"] for vm in cloud.vms)
    (main,) = spec["containers"]
    assert main["resources"] == {
        "requests": {"cpu": "1", "memory": "1Gi", "ephemeral-storage": "300Gi", "nvidia.com/gpu": "8"},
        "limits": {"cpu": "4", "ephemeral-storage": "300Gi", "nvidia.com/gpu": "8"},
    }
    assert spec["nodeSelector"]["nvidia.com/gpu.product"] == "NVIDIA-H100-80GB-HBM3"
    assert [vm.state for vm in cloud.vms] == ["running", "running"]
    assert (spec["restartPolicy"], main["securityContext"]["privileged"]) == ("Never", True)
    mounts = {it["mountPath"]: it.get("readOnly", False) for it in main["volumeMounts"]}
    assert mounts == {"/dev/shm": False, "/data": False, "/same": True, "/cache": False}  # And so no token.
    assert [it.get("emptyDir") for it in spec["volumes"]] == [
        {"medium": "Memory", "sizeLimit": "512Mi"},
        None,
        None,
    ]
    assert (cloud.vms[0].host_paths, cloud.vms[0].boot_script) == (
        {"/cache": "/mnt/cache"},
        container_script(KEY),
    )
    assert "$" not in main["command"][2].replace("$$", "")
    assert [vm.environment for vm in cloud.vms] == [{}, {"NVIDIA_VISIBLE_DEVICES": "void"}]
    assert "nvidia.com/gpu" not in str(plain["tolerations"])


def test_a_claim_is_registered_by_its_name_and_says_when_it_is_lost(cloud, backend, east):
    name = cloud.add_disk("", 7)
    disk = backend.find_volume(backend.volume_region("EAST"), disk_id=name)
    assert (disk.size_gb, disk.is_shared, list(backend.inventory().resources)) == (7, False, [])
    east.call("PATCH", f"persistentvolumeclaims/{name}/status", {"status": {"phase": "Lost"}})
    assert backend.find_volume("east", disk_id=name).state is DiskState.FAILED
    assert backend.volume_zones("north") == []
    for name in ("..", "../secrets", "No Such"):
        with pytest.raises(Fatal, match="cannot be the name of a claim"):
            backend.find_volume("east", disk_id=name)
    with pytest.raises(Fatal, match="accessModes"):
        backend.create_volume(DiskOrder(uuid4(), "data", "east", "", 1, options={"access_modes": ["All"]}))


def test_wherever_a_launch_is_cut_off_its_pull_secret_is_neither_late_nor_left(cloud, backend):
    def cut_off(action):
        ticket = prepare(backend, cloud, container=Container(IMAGE, LOGIN))
        cloud.fail(action, "drop_after")
        with pytest.raises(Unsure):
            backend.launch(ticket)
        return ticket

    for action in ("launch", "other"):  # After the pod, and after the secret.
        ticket = cut_off(action)
        assert any(backend.find(ticket).state is MachineState.RUNNING for _ in range(2))
        assert cloud.vms[-1].login == (LOGIN.username, LOGIN.password)
        cloud.end(cloud.vms[-1])  # As when somebody deletes the pod while the server is down.
        assert billed(cloud) == []
        end(backend, cloud, cut_off(action))
        assert billed(cloud) == []


def test_a_real_quota_refuses_a_pod_or_its_secret_in_its_own_words(cloud, backend, east):
    ticket = prepare(backend, cloud, container=Container(IMAGE, LOGIN))
    hard = {"requests.nvidia.com/gpu": "4", "secrets": "0"}
    east.call("POST", "resourcequotas", {"metadata": {"name": "team"}, "spec": {"hard": hard}})
    east.call(
        "PATCH", "resourcequotas/team/status", {"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}}
    )
    probe = f"/api/v1/namespaces/{east.namespace}/secrets?dryRun=All"
    wait_until(lambda: b"exceeded" in cloud.plane.request("POST", probe, {"metadata": {"name": "x"}}).data)

    with pytest.raises(OverQuota, match=r"exceeded quota: team, requested: requests.nvidia.com/gpu=8"):
        backend.launch(prepare(backend, cloud, cloud.BIG))
    machine = backend.launch(ticket)
    assert (machine.state, "exceeded quota: team" in machine.message) == (MachineState.STOPPED, True)
    assert "s3cret" not in machine.message
    end(backend, cloud, ticket)
    assert billed(cloud) == []


def test_a_pod_says_why_it_is_stuck_or_evicted_even_once_it_is_gone(cloud, backend, east):
    backend.launch(ticket := prepare(backend, cloud))
    vm = cloud.vms[0]

    def record(reason, message):
        about = {"kind": "Pod", "name": vm.id, "namespace": east.namespace}
        event = {"involvedObject": about, "reason": reason, "message": message}
        east.call("POST", "events", event | {"metadata": {"generateName": "e"}})

    east.report_container(vm.id, "Pending", {"waiting": {"reason": "ContainerCreating"}})
    east.report(vm.id, startTime="2020-01-01T00:00:00Z")
    record("FailedMount", "no such share")
    assert backend.find(ticket).message == "FailedMount: no such share."

    cloud.interrupt(vm)
    machine = backend.find(ticket)
    assert (machine.loss, machine.message) == (
        Loss.INTERRUPTED,
        "Evicted: The node was low on resource: memory.",
    )
    assert [it.is_stopped for it in backend.inventory().resources] == [True]

    cloud.end(vm)
    assert backend.find(ticket) is None
    record("Preempted", "by pod 7")
    machine = backend.find(ticket)
    assert (machine.state, machine.loss, machine.message) == (
        "gone",
        Loss.INTERRUPTED,
        "Preempted: by pod 7.",
    )


def test_the_jump_pod_is_shared_keeps_its_keys_and_is_remade(cloud, backend, east):
    backend.launch(ticket := prepare(backend, cloud))
    jump, controller = backend.find(ticket).jump, cloud.jumps["east"]
    name, first_pod = f"dstackd-{backend.server_id.hex[:16]}-jump", controller.vm
    assert (jump.hostname, jump.private_key) == (east.address, east.secret(name)["client_key"])
    assert jump.port == east.call("GET", f"services/{name}")["spec"]["ports"][0]["nodePort"]
    assert jump.private_key not in first_pod.boot_script + str(ticket.request)
    stays = [it.get("tolerationSeconds", 0) for it in cloud.pod(first_pod)["spec"]["tolerations"]]
    assert max(stays) < 10  # On a lost node. Its jobs are given up after two minutes of silence.
    restarted = type(backend)(backend.config, backend.server_id)
    assert (restarted.find(ticket).jump, controller.vm) == (jump, first_pod)

    east.call("DELETE", f"deployments/{name}")
    east.call("DELETE", f"services/{name}")
    assert backend.find(ticket).hostname is None
    assert (backend.find(ticket).jump.private_key, controller.vm is first_pod) == (jump.private_key, False)

    east.call("DELETE", f"secrets/{name}")
    assert backend.find(ticket).hostname is None
    assert backend.find(ticket).jump.private_key != jump.private_key
    assert east.secret(name)["authorized_keys"] in controller.vm.boot_script


def test_proxy_jump_is_followed_and_a_jump_pod_that_cannot_start_says_why(cloud, east):
    def with_jump(**proxy_jump):
        single = {"contexts": [{"name": "east", "proxy_jump": proxy_jump}]}
        return make_backend(cloud, cloud.config | single)

    backend = with_jump(hostname="door.example.com", port=30022)  # The cluster hands out higher ones.
    backend.launch(ticket := prepare(backend, cloud))
    jump = backend.find(ticket).jump
    assert (jump.hostname, jump.port) == ("door.example.com", 30022)
    with pytest.raises(Fatal, match="range of valid ports is 30000-32767"):
        prepare(with_jump(port=22), cloud)

    backend = with_jump(image="team/missing")
    backend.launch(ticket := prepare(backend, cloud))
    with pytest.raises(Fatal, match=r"jump pod .* does not start. ErrImagePull: .*team/missing"):
        backend.complete(ticket, backend.find(ticket))
    assert [it.subject for it in backend.diagnose() if not it.is_ok] == ["jump pod in east"]
