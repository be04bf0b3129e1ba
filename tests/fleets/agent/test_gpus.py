import shutil
import subprocess

import pytest

from fleets.agent import amd, nvidia

from .driver import FOREVER, Host
from .machine import Machine, next_message

NVIDIA_NAMES = {
    "NVIDIA H100 80GB HBM3": "H100",
    "NVIDIA H100 PCIe": "H100",
    "NVIDIA H100 NVL": "H100NVL",
    "NVIDIA A100-SXM4-40GB": "A100",
    "NVIDIA A10G": "A10G",
    "NVIDIA GH200 480GB": "GH200",
    "NVIDIA L40S": "L40S",
    "Tesla T4": "T4",
    "Tesla V100-SXM2-16GB": "V100",
    "NVIDIA GeForce RTX 4090": "RTX4090",
    "NVIDIA GeForce RTX 3090 Ti": "RTX3090Ti",
    "NVIDIA RTX A6000": "A6000",
    "NVIDIA RTX 6000 Ada Generation": "RTX6000Ada",
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": "RTXPRO6000",
    "Quadro RTX 8000": "RTX8000",
}
AMD_NAMES = {
    "AMD Instinct MI300X": "MI300X",
    "Instinct MI210": "MI210",
    "MI300X-O": "MI300X",
    "AMD Instinct MI300X VF": "MI300X",
    "Aqua Vanjaram [Instinct MI325X]": "MI325X",
    "AMD Radeon RX 7900 XTX": "RX7900XTX",
    "AMD Radeon Graphics": "Radeon",
}
SHOW_DEVICES = 'echo "${ROCR_VISIBLE_DEVICES-unset}/${CUDA_VISIBLE_DEVICES-unset}"'


@pytest.mark.parametrize(("product", "name"), NVIDIA_NAMES.items())
def test_nvidia_gpus_are_named_as_users_write_them(product: str, name: str) -> None:
    assert nvidia.gpu_name(product) == name


@pytest.mark.parametrize(("product", "name"), AMD_NAMES.items())
def test_amd_gpus_are_named_as_users_write_them(product: str, name: str) -> None:
    assert amd.gpu_name(product) == name


def test_gpus_are_listed_in_the_driver_s_order(host: Host) -> None:
    machine = Machine(host)
    gpus = machine.install(count=2)
    gpus.set_gpu(0, model="NVIDIA GB10", memory_mib=None, compute_capability="12.1", ecc_errors=None)
    facts = machine.connect().hello["host"]
    assert facts["gpus"] == [
        {"vendor": "nvidia", "name": "GB10", "memory_mib": 0, "compute_capability": [12, 1]},
        {"vendor": "nvidia", "name": "H100", "memory_mib": 81559, "compute_capability": [9, 0]},
    ]
    assert (facts["gpu_driver"], facts["health"], facts["problems"]) == ("570.148.08", "healthy", [])


def test_an_old_driver_is_asked_only_what_it_knows(host: Host) -> None:
    machine = Machine(host)
    machine.install(model="Tesla T4", memory_mib=15360, faults=["hot"]).set_tool(driver="440.33.01")
    facts = machine.connect().hello["host"]
    assert facts["gpus"] == [
        {"vendor": "nvidia", "name": "T4", "memory_mib": 15360, "compute_capability": None}
    ]
    assert facts["health"] == "warning"


@pytest.mark.parametrize("rocm", [6, 7])
def test_amd_gpus_are_read_from_either_form(host: Host, rocm: int) -> None:
    machine = Machine(host)
    machine.install("amd", count=2, ecc_errors=None).set_tool(rocm=rocm)
    facts = machine.connect().hello["host"]
    card = {"vendor": "amd", "name": "MI300X", "memory_mib": 196592, "compute_capability": None}
    assert (facts["gpus"], facts["gpu_driver"], facts["health"]) == ([card, card], "6.10.5", "healthy")


def test_amd_smi_is_found_in_rocm_s_folder(host: Host) -> None:
    machine = Machine(host)
    machine.install("amd", folder="opt/rocm/bin")
    assert len(machine.connect().hello["host"]["gpus"]) == 1


def test_a_leftover_nvidia_smi_does_not_hide_amd_gpus(host: Host) -> None:
    machine = Machine(host)
    machine.install("nvidia").set_tool(condition="no_driver")
    machine.install("amd")
    facts = machine.connect().hello["host"]
    assert ([gpu["vendor"] for gpu in facts["gpus"]], facts["health"]) == (["amd"], "healthy")


@pytest.mark.parametrize(("gpus", "shown"), [([2, 3], b"2,3/0,1\n"), ([], b"/\n")], ids=["some", "none"])
def test_a_job_on_an_amd_host_sees_only_its_own_gpus(host: Host, gpus: list[int], shown: bytes) -> None:
    env = {"ROCR_VISIBLE_DEVICES": "0,1,2,3", "CUDA_VISIBLE_DEVICES": "3"}
    assert Machine(host).connect().run(SHOW_DEVICES, gpus=gpus, gpu_vendor="amd", env=env)[1] == shown


def test_amd_gpus_are_given_by_the_runtime_s_numbers_not_the_tool_s(host: Host) -> None:
    machine = Machine(host)
    machine.write("sys/class/kfd/kfd/topology/nodes/0/properties", "simd_count 0\nlocation_id 0\n")
    for node, bus in {2: 0x30, 9: 0x10, 10: 0x20}.items():
        properties = f"simd_count 1216\nlocation_id {bus << 8}\ndomain 0\ndrm_render_minor {128 + node}\n"
        machine.write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", properties)
    assert machine.connect().run(SHOW_DEVICES, gpus=[0, 2], gpu_vendor="amd")[1] == b"1,0/0,1\n"


@pytest.mark.gpu
def test_a_real_nvidia_gpu_is_found_checked_and_sampled(host: Host) -> None:
    tool = shutil.which("nvidia-smi")
    listing = subprocess.run([tool, "-L"], capture_output=True, text=True).stdout if tool else ""
    count = sum(line.startswith("GPU ") for line in listing.splitlines())
    if not count:
        pytest.skip("needs an NVIDIA GPU")
    link = host.connect()
    facts = link.hello["host"]
    assert len(facts["gpus"]) == count
    assert facts["health"] != "failure", facts["problems"]
    assert facts["gpu_driver"][0].isdigit()
    link.wait_for("started", link.start(FOREVER, gpus=[0], gpu_vendor="nvidia"))
    link.sync(sample_seconds=0.5)
    [usage] = next_message(link, "samples")["samples"][0]["gpus"]
    assert usage["busy_percent"] in (None, *range(101))
    assert (usage["memory_bytes"] is None) == (facts["gpus"][0]["memory_mib"] == 0)
