"""The host's devices that a container gets: its own GPUs, and the network adapters for RDMA."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

from ..gpus import amd_render_nodes, amd_runtime_indexes
from ..protocol import Workload
from ..runtime import StartFailed

_RDMA_DEVICES = Path("/dev/infiniband")  # EFA adapters are here too.


def gpu_variables(workload: Workload, *, privileged: bool) -> dict[str, str]:
    """Neither the image nor the job's `env` may override these."""
    on_host = ",".join(map(str, workload["gpus"]))
    renumbered = ",".join(map(str, range(len(workload["gpus"]))))
    is_amd = workload["gpu_vendor"] == "amd"
    # A privileged container has every device of the host, and can only be pointed at its own.
    variables = {
        # Where NVIDIA's runtime is the default, a CUDA image's own `all` would be obeyed.
        "NVIDIA_VISIBLE_DEVICES": on_host if on_host and not is_amd else "void",
        # HIP reads this too, among the devices that ROCR leaves.
        "CUDA_VISIBLE_DEVICES": on_host if privileged and not is_amd else renumbered,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }
    if is_amd:
        in_runtime = ",".join(map(str, amd_runtime_indexes(workload["gpus"])))
        variables["ROCR_VISIBLE_DEVICES"] = in_runtime if privileged else renumbered
    return variables


def device_settings(workload: Workload) -> dict[str, Any]:
    """Return their part of `HostConfig`."""
    gpus, is_amd = workload["gpus"], workload["gpu_vendor"] == "amd"
    try:
        amd = [Path(path) for path in ("/dev/kfd", *amd_render_nodes(gpus))] if gpus and is_amd else []
        rdma = sorted(path for path in _RDMA_DEVICES.glob("*") if path.is_char_device())
        return describe_devices(nvidia=[] if is_amd else gpus, amd=amd, rdma=rdma)
    except OSError as error:
        raise StartFailed(f"Cannot give the job the device {error.filename}: {error.strerror}.") from None


def describe_devices(*, nvidia: Sequence[int], amd: Sequence[Path], rdma: Sequence[Path]) -> dict[str, Any]:
    nodes = [*amd, *rdma]
    settings: dict[str, Any] = {
        "Devices": [
            {"PathOnHost": str(node), "PathInContainer": str(node), "CgroupPermissions": "rw"}
            for node in nodes
        ],
        # By number: the image's `render` and `video`, if it has them, are not the host's.
        "GroupAdd": [str(group) for group in sorted({node.stat().st_gid for node in nodes} - {0})],
    }
    if nvidia:
        request = {"Driver": "nvidia", "DeviceIDs": list(map(str, nvidia)), "Capabilities": [["gpu"]]}
        settings["DeviceRequests"] = [request]
    if rdma:  # Memory that is registered with an adapter is locked.
        settings["CapAdd"] = ["IPC_LOCK"]
        settings["Ulimits"] = [{"Name": "memlock", "Soft": -1, "Hard": -1}]
    return settings
