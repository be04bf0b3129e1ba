"""Machines in a few words."""

from collections import Counter

from backends.matching import MIB_PER_GB
from backends.offers import Hardware


def gigabytes(mib: int) -> str:
    return f"{mib / MIB_PER_GB:.0f} GB"


def describe_gpus(hardware: Hardware) -> str:
    gpus = Counter(f"{gpu.name} ({gigabytes(gpu.memory_mib)})" for gpu in hardware.gpus)
    return ", ".join(f"{count} x {gpu}" for gpu, count in gpus.items())


def describe_hardware(hardware: Hardware) -> str:
    sizes = f"{gigabytes(hardware.memory_mib)} memory, {gigabytes(hardware.disk_mib)} disk"
    return ", ".join(filter(None, [describe_gpus(hardware), f"{hardware.cpus} CPU", sizes]))


def hourly(price: float) -> str:
    """Cents would round a small machine's price away."""
    return f"${price:,.2f}" if round(price, 2) == round(price, 4) else f"${price:,.4f}"
