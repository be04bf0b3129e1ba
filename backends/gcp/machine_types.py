"""What the catalogue does not say of machine types."""

from backends.offers import Gpu

_HYPERDISK_ONLY = ("a3-ultragpu", "a4", "c4", "g4", "h3", "h4", "m4", "n4", "x4", "z4")
_NEVER_MIGRATED = ("h3", "h4", "x4", "z3", "z4")
_COMPACT_SERIES = {"a2", "a3", "a4", "c2", "c2d", "c3", "c3d", "c4", "c4d", "g2", "g4", "h3", "n2", "n2d"}

# N1 is given its GPUs. The other series bring theirs.
ATTACHED_GPUS = {
    "P4": "nvidia-tesla-p4",
    "P100": "nvidia-tesla-p100",
    "T4": "nvidia-tesla-t4",
    "V100": "nvidia-tesla-v100",
}
# Beside the first interface.
EXTRA_INTERFACES = {
    "a3-edgegpu-8g": 4,
    "a3-highgpu-8g": 4,
    "a3-megagpu-8g": 8,
    "a3-ultragpu-8g": 1,
    "a4-highgpu-8g": 1,
}
ROCE_INTERFACES = {"a3-ultragpu-8g": 8, "a4-highgpu-8g": 8}


def series_of(machine_type: str) -> str:
    return machine_type.partition("-")[0]


def boot_disk_type(machine_type: str) -> str:
    is_hyperdisk = machine_type.startswith(_HYPERDISK_ONLY) or machine_type.endswith("-metal")
    return "hyperdisk-balanced" if is_hyperdisk else "pd-balanced"


def can_migrate(machine_type: str) -> bool:
    return not machine_type.startswith(_NEVER_MIGRATED) and not machine_type.endswith("-metal")


def can_be_collocated(machine_type: str) -> bool:
    return series_of(machine_type) in _COMPACT_SERIES


def attached_gpus(machine_type: str, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    return gpus if series_of(machine_type) == "n1" else ()
