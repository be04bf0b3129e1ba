"""The host's GPUs, whoever made them. Only one vendor's count: NVIDIA's, where there are both."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Sequence

from . import amd, nvidia
from .health import GpuSurvey, Problem
from .protocol import GpuUsage
from .tools import ToolFailed, ToolRunner

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_GPU_CLASSES = ("0x03", "0x12")  # Display controllers and accelerators.
_KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")
_FIRST_RENDER_MINOR = 128


class _AmdDevice(NamedTuple):
    runtime_index: int
    render_minor: int


def survey_gpus(runner: ToolRunner, *, known_vendor: str | None) -> GpuSurvey:
    """Once a vendor is known, no other is asked: a lost card must not give way to a built-in one."""
    vendors = (("nvidia", nvidia.survey, nvidia.PCI_VENDOR), ("amd", amd.survey, amd.PCI_VENDOR))
    for vendor, survey, pci_vendor in vendors:
        if known_vendor not in (None, vendor):
            continue
        try:
            found = survey(runner)
        except ToolFailed as error:
            if error.shows_gpus or known_vendor or _is_on_the_bus(pci_vendor):
                return GpuSurvey([], None, [Problem("failure", str(error))])
        else:
            if found and (found.gpus or found.problems):
                return found
    return GpuSurvey([], None, [])


def gpu_usage(runner: ToolRunner, vendor: str | None) -> dict[int, GpuUsage]:
    """By position, and without those that the tool says nothing of."""
    try:
        return amd.usage(runner) if vendor == "amd" else nvidia.usage(runner)
    except ToolFailed:  # The next check of the host tells.
        return {}


def amd_render_nodes(positions: Sequence[int]) -> list[str]:
    return [f"/dev/dri/renderD{device.render_minor}" for device in _amd_devices(positions)]


def amd_runtime_indexes(positions: Sequence[int]) -> list[int]:
    """The numbers by which ROCR_VISIBLE_DEVICES knows these GPUs."""
    return [device.runtime_index for device in _amd_devices(positions)]


def _amd_devices(positions: Sequence[int]) -> list[_AmdDevice]:
    """amd-smi lists GPUs by PCI address, but ROCm's runtime in the order of the driver's nodes."""
    nodes = [node for node in map(_read_kfd_node, _kfd_nodes()) if node.get("simd_count")]  # Others are CPUs.
    order = sorted(range(len(nodes)), key=lambda i: (nodes[i].get("domain", 0), nodes[i]["location_id"]))
    devices = {position: _AmdDevice(i, nodes[i]["drm_render_minor"]) for position, i in enumerate(order)}
    # Where a sandbox hides the nodes, the plain order is the best guess.
    return [devices.get(each, _AmdDevice(each, _FIRST_RENDER_MINOR + each)) for each in positions]


def _kfd_nodes() -> list[Path]:
    return sorted(_KFD_NODES.glob("[0-9]*"), key=lambda node: int(node.name))


def _read_kfd_node(node: Path) -> dict[str, int]:
    try:
        lines = (node / "properties").read_text().splitlines()
    except OSError:  # A GPU that this container was not given, and that the runtime skips too.
        return {}
    return {name: int(value) for name, _, value in (line.partition(" ") for line in lines) if value.isdigit()}


def _is_on_the_bus(pci_vendor: str) -> bool:
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            if (
                (device / "vendor").read_text().strip() == pci_vendor
                and (device / "class").read_text().startswith(_GPU_CLASSES)
                and (device / "driver").resolve().name != "vfio-pci"  # Then it is a virtual machine's.
            ):
                return True
    return False
