"""Which GPU a node has, from its labels."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from backends.catalogue import compute_capability
from backends.matching import MIB_PER_GB
from backends.offers import Gpu
from backends.resources import GpuVendor

# Each is also the key of the taint that keeps other pods off such nodes.
RESOURCES = {GpuVendor.NVIDIA: "nvidia.com/gpu", GpuVendor.AMD: "amd.com/gpu"}
UNKNOWN = "unknown"

# Of NVIDIA's feature discovery, GKE and Karpenter.
_NVIDIA_PRODUCT_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
)
_NVIDIA_BRANDS = ("NVIDIA", "TESLA", "GEFORCE", "QUADRO")
_NVIDIA_MODEL = re.compile(r"RTX(PRO)?A?\d+(TI|ADA)?|G?[A-Z]\d+[GS]?")
# As they are sold. The driver reports less, and `gpu: 24GB` should find an A10G.
_NVIDIA_MODELS_BY_GB = {
    8: "P4",
    16: "P100 T4 V100",
    24: "A10 A10G L4",
    40: "A100",
    48: "A40 L40 L40S",
    80: "H100",
    141: "H200",
    180: "B200",
}
_AMD_MODELS = {  # With their GB and their PCI device ids.
    "MI100": (32, "738c"),
    "MI210": (64, "740f"),
    "MI250": (128, "740c"),
    "MI250X": (128, "7408"),
    "MI300A": (128, "74a0"),
    "MI300X": (192, "74a1 74a9 74b5 74bd"),
    "MI308X": (128, "74a2 74b6"),
    "MI325X": (256, "74a5"),
    "MI350X": (288, "75a0"),
    "MI355X": (288, "75a3"),
}
_AMD_DEVICE = re.compile(r"(?:beta\.)?amd\.com/gpu\.device-id[.=]([0-9a-f]{4})\b")


@dataclass(frozen=True)
class Model:
    gpu: Gpu
    selector: Mapping[str, str]  # The labels that tell nodes with it from others.


def identify(vendor: GpuVendor, labels: Mapping[str, str]) -> Model:
    found = _nvidia(labels) if vendor is GpuVendor.NVIDIA else _amd(labels)
    return found or Model(Gpu(vendor, UNKNOWN, 0), {})


def _nvidia(labels: Mapping[str, str]) -> Model | None:
    if (label := next(filter(labels.get, _NVIDIA_PRODUCT_LABELS), None)) is None:
        return None
    words = [word for word in labels[label].upper().split("-") if word not in _NVIDIA_BRANDS]
    model = _NVIDIA_MODEL.match("".join(words)) if "RTX" in words[:1] else None
    model = model or next(filter(None, map(_NVIDIA_MODEL.fullmatch, words)), None)
    name = model[0].replace("TI", "Ti").replace("ADA", "Ada") if model else "".join(words) or UNKNOWN
    major, minor = (labels.get(f"nvidia.com/gpu.compute.{part}", "") for part in ("major", "minor"))
    level = (int(major), int(minor)) if major.isdecimal() and minor.isdecimal() else compute_capability(name)
    gpu = Gpu(GpuVendor.NVIDIA, name, _nvidia_gb(name, labels[label], labels) * MIB_PER_GB, level)
    return Model(gpu, {label: labels[label]})


def _nvidia_gb(name: str, product: str, labels: Mapping[str, str]) -> int:
    # A GH200 is named after its host's memory.
    if name != "GH200" and (sizes := re.findall(r"(\d+)GB", product.upper())):
        return int(sizes[-1])  # The last is that of a MIG slice.
    sold = next((gb for gb, names in _NVIDIA_MODELS_BY_GB.items() if name in names.split()), 0)
    reported = labels.get("nvidia.com/gpu.memory", "")
    measured = round(int(reported) / MIB_PER_GB) if reported.isdecimal() else sold
    return sold if 0.9 * sold <= measured <= sold else measured


def _amd(labels: Mapping[str, str]) -> Model | None:
    devices = {
        found[1]: key for key in sorted(labels) if (found := _AMD_DEVICE.match(f"{key}={labels[key]}"))
    }
    if len(devices) != 1:  # A pod cannot choose among a node's models.
        return None
    ((device, label),) = devices.items()
    vram = re.fullmatch(r"(\d+)GB?", labels.get("amd.com/gpu.vram", ""))
    known = ((name, gb) for name, (gb, ids) in _AMD_MODELS.items() if device in ids.split())
    name, gb = next(known, (UNKNOWN, 0))
    return Model(
        Gpu(GpuVendor.AMD, name, (int(vram[1]) if vram else gb) * MIB_PER_GB), {label: labels[label]}
    )
