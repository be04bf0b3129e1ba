"""What the host has to offer."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Literal

from .addresses import host_addresses
from .procfs import boot_id
from .protocol import GpuFacts, HostFacts

_MIB = 1024 * 1024
_ARCHES: dict[str, Literal["x86", "arm"]] = {"x86_64": "x86", "aarch64": "arm"}
_GPU_QUERY = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
# The driver may take a second to wake each card, but the link must hear Hello before it hangs up.
_GPU_QUERY_SECONDS = 15
_BRAND = re.compile(r"\b(NVIDIA|Tesla|GeForce|Quadro|Generation|Blackwell.*)\b|\bRTX (?=A\d)")
_DATA_CENTER_MODEL = re.compile(r"[A-Z]{1,2}\d+[A-Z]?\b( NVL\b)?")


def host_facts(state_dir: Path) -> HostFacts:
    return {
        "cpus": len(os.sched_getaffinity(0)),
        "arch": _ARCHES.get(os.uname().machine),
        "memory_mib": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _MIB,
        "disk_mib": shutil.disk_usage(state_dir).free // _MIB,
        "gpus": [_parse_gpu(line) for line in _query_gpus().splitlines() if "," in line],
        "gpu_driver": None,
        "boot_id": boot_id(),
        "addresses": host_addresses(),
        "runs_containers": False,
        "health": "healthy",
        "problems": [],
    }


def gpu_name(product: str) -> str:
    """Shorten the driver's name for a card to the one that users write: no brand, form or memory size."""
    name = _BRAND.sub("", product).strip()
    model = _DATA_CENTER_MODEL.match(name)
    return (model[0] if model else name).replace(" ", "")


def _parse_gpu(line: str) -> GpuFacts:
    product, _, memory = line.rpartition(",")
    # A card that shares the host's memory says "[N/A]". Leaving it out would shift the others' positions.
    memory_mib = int(memory) if memory.strip().isdigit() else 0
    return {"vendor": "nvidia", "name": gpu_name(product), "memory_mib": memory_mib, "compute_capability": None}


def _query_gpus() -> str:
    try:
        tool = subprocess.Popen(
            _GPU_QUERY, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError:
        return ""
    try:
        output, _ = tool.communicate(timeout=_GPU_QUERY_SECONDS)
    except subprocess.TimeoutExpired:
        tool.kill()  # And not waited for: stuck in a broken driver, it may never die.
        return ""
    return output.decode(errors="replace") if tool.returncode == 0 else ""
