"""From what a host reports to the hardware that runs are matched against."""

from dataclasses import replace

from backends.matching import MIB_PER_GB
from backends.offers import Hardware

_NOMINAL_GPU_GB = (
    2,
    4,
    6,
    8,
    10,
    11,
    12,
    16,
    20,
    24,
    32,
    40,
    48,
    64,
    80,
    94,
    96,
    128,
    141,
    180,
    192,
    256,
    288,
)
_MOST_RESERVED = 0.07  # With error correction on, a driver shows a sixteenth less than the label says.


def as_advertised(hardware: Hardware) -> Hardware:
    """Give each GPU the memory on its label, since people ask for `gpu: 24GB` and not for 23,028 MiB."""
    gpus = tuple(replace(gpu, memory_mib=_nominal_mib(gpu.memory_mib)) for gpu in hardware.gpus)
    return replace(hardware, gpus=gpus)


def _nominal_mib(usable_mib: int) -> int:
    usable = usable_mib / MIB_PER_GB
    nominal = (size for size in _NOMINAL_GPU_GB if size * (1 - _MOST_RESERVED) <= usable <= size + 0.5)
    return next(nominal, round(usable)) * MIB_PER_GB
