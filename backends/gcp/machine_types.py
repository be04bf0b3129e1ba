"""What the catalogue does not say of machine types."""

from functools import cache

from backends.offers import Gpu

_HYPERDISK_ONLY = ("a3-ultragpu", "a4", "c4", "g4", "h3", "h4", "m4", "n4", "x4", "z4")
# Series by the disks that they take. Where in doubt a disk is allowed, and an attach that fails says why.
_NO_HYPERDISK = {"e2", "t2a"}
_NO_BALANCED_HYPERDISK = _NO_HYPERDISK | {"a2", "c2", "c2d", "g2", "n1", "n2", "n2d", "t2d"}
_NO_STANDARD_DISK = {"a3", "c3", "c3d", "g2", "m3", "z3"}
_EXTREME_DISK = {"m1", "m2", "m3", "n2", "n2d"}
_OTHER_HYPERDISK = "hyperdisk"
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
    return "pd-balanced" if _takes_persistent_disks(machine_type) else "hyperdisk-balanced"


@cache
def disk_kinds(machine_type: str) -> tuple[str, ...]:
    """Those that it can attach, as `kind_of_disk` names them."""
    series, is_persistent = series_of(machine_type), _takes_persistent_disks(machine_type)
    takes = {
        "pd-balanced": is_persistent,
        "pd-ssd": is_persistent,
        "pd-standard": is_persistent and series not in _NO_STANDARD_DISK,
        "pd-extreme": series in _EXTREME_DISK,
        "hyperdisk-balanced": series not in _NO_BALANCED_HYPERDISK,
        _OTHER_HYPERDISK: series not in _NO_HYPERDISK,
    }
    return tuple(kind for kind, is_taken in takes.items() if is_taken)


def kind_of_disk(disk_type: str) -> str:
    """The rarer Hyperdisks count as one, since their support varies even within a series."""
    is_rare = disk_type.startswith("hyperdisk") and disk_type != "hyperdisk-balanced"
    return _OTHER_HYPERDISK if is_rare else disk_type


def _takes_persistent_disks(machine_type: str) -> bool:
    return not machine_type.startswith(_HYPERDISK_ONLY) and not machine_type.endswith("-metal")


def can_migrate(machine_type: str) -> bool:
    return not machine_type.startswith(_NEVER_MIGRATED) and not machine_type.endswith("-metal")


def can_be_collocated(machine_type: str) -> bool:
    return series_of(machine_type) in _COMPACT_SERIES


def attached_gpus(machine_type: str, gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    return gpus if series_of(machine_type) == "n1" else ()
