import os
import stat
from pathlib import Path

import psutil
import pytest

from fleets.agent.host import gpu_name

from .driver import Host, Link

STANDINS = Path(__file__).parents[2] / "standins"
GPU_NAMES = {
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


@pytest.mark.parametrize(("product", "name"), GPU_NAMES.items())
def test_gpus_are_named_as_users_write_them(product: str, name: str) -> None:
    assert gpu_name(product) == name


def test_hello_comes_first_and_describes_the_host(link: Link) -> None:
    facts = link.hello["host"]
    assert (link.hello["type"], link.hello["epoch"]) == ("hello", 0)
    assert facts["arch"] in ("x86", "arm")
    assert facts["memory_mib"] == psutil.virtual_memory().total >> 20
    assert 0 < facts["disk_mib"] <= psutil.disk_usage(str(link.host.state_dir)).total >> 20


def test_only_usable_cpus_count(host: Host) -> None:
    link = host.connect(wrapper=["taskset", "-c", str(max(os.sched_getaffinity(0)))])
    assert link.hello["host"]["cpus"] == 1


def test_gpus_are_listed_in_the_driver_s_order(host: Host) -> None:
    cards = "NVIDIA H100 80GB HBM3, 81559\nNVIDIA GB10, [N/A]\nTesla T4, 15360"
    link = host.connect(env={"PATH": str(STANDINS), "STANDIN_GPUS": cards})
    assert link.hello["host"]["gpus"] == [
        {"vendor": "nvidia", "name": "H100", "memory_mib": 81559},
        {"vendor": "nvidia", "name": "GB10", "memory_mib": 0},
        {"vendor": "nvidia", "name": "T4", "memory_mib": 15360},
    ]


@pytest.mark.parametrize("path", [str(STANDINS), "/nonexistent"], ids=["failing", "missing"])
def test_without_a_working_nvidia_smi_there_are_no_gpus(host: Host, path: str) -> None:
    assert host.connect(env={"PATH": path}).hello["host"]["gpus"] == []


def test_the_state_directory_is_private(link: Link) -> None:
    assert stat.S_IMODE(link.host.state_dir.stat().st_mode) == 0o700


def test_the_state_directory_may_be_longer_than_a_socket_address(host: Host) -> None:
    host.state_dir /= "long" * 50
    assert host.connect().run("echo hi")[1] == b"hi\n"
