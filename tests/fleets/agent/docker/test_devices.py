"""GPUs and network adapters. The stand-in only records them, so these tests read what it was asked for."""

import os

from fleets.agent.docker.devices import describe_devices

from ..machine import Machine

SHOW = 'echo "$NVIDIA_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES/${ROCR_VISIBLE_DEVICES-unset}" ready; sleep 600'
GREEDY = {"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_VISIBLE_DEVICES": "0,1,2,3"}


def connect(docker, *devices):
    machine = Machine(docker.host)
    machine.show_only_devices(*devices)
    docker.link = machine.connect()
    return machine


def given(docker, **fields):
    """The variables that a job sees, its NVIDIA GPUs and its device nodes."""
    job_id = docker.hold(SHOW, **fields)
    settings = docker.settings(job_id)
    return (
        docker.link.output[job_id].split()[0].decode(),
        [gpu for request in settings.get("DeviceRequests", ()) for gpu in request["DeviceIDs"]],
        [device["PathOnHost"] for device in settings["Devices"]],
    )


def test_a_container_gets_its_nvidia_gpus_whatever_the_image_or_the_job_says(stand_in):
    connect(stand_in)
    job = {"image": "test/app:1", "gpu_vendor": "nvidia", "env": GREEDY}
    assert given(stand_in, **job, gpus=[2, 3]) == ("2,3/0,1/unset", ["2", "3"], [])
    assert given(stand_in, **job, gpus=[]) == ("void//unset", [], [])
    assert given(stand_in, **job, gpus=[1], privileged=True) == ("1/1/unset", ["1"], [])


def test_a_container_gets_the_render_nodes_of_its_amd_gpus(stand_in):
    machine = connect(stand_in, "kfd", "dri/renderD130", "dri/renderD137")
    for node, bus in {2: 0x30, 9: 0x10, 10: 0x20}.items():
        properties = f"simd_count 1216\nlocation_id {bus << 8}\ndrm_render_minor {128 + node}\n"
        machine.write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", properties)
    job = {"gpu_vendor": "amd", "env": GREEDY}
    nodes = ["/dev/kfd", "/dev/dri/renderD137", "/dev/dri/renderD130"]

    assert given(stand_in, **job, gpus=[0, 2]) == ("void/0,1/0,1", [], nodes)
    assert given(stand_in, **job, gpus=[]) == ("void//", [], [])
    # It has every node, and ROCm numbers them in the driver's order.
    assert given(stand_in, **job, gpus=[0, 2], privileged=True) == ("void/0,1/1,0", [], nodes)
    assert "/dev/dri/renderD138" in stand_in.failure("failed_to_start", **job, gpus=[1])


def test_every_container_gets_the_infiniband_and_efa_adapters(stand_in):
    connect(stand_in, "infiniband/uverbs0", "infiniband/rdma_cm", "infiniband/by-path/pci-0")
    settings = stand_in.settings(stand_in.hold())

    nodes = [device["PathInContainer"] for device in settings["Devices"]]
    assert nodes == ["/dev/infiniband/rdma_cm", "/dev/infiniband/uverbs0"]
    assert settings["CapAdd"] == ["IPC_LOCK"]
    assert settings["Ulimits"] == [{"Name": "memlock", "Soft": -1, "Hard": -1}]


def test_a_job_joins_the_group_that_owns_its_devices(tmp_path):
    node, group = tmp_path / "kfd", os.getgid() or 109
    node.touch()
    os.chown(node, -1, group)
    assert describe_devices(nvidia=[], amd=[node], rdma=[])["GroupAdd"] == [str(group)]
