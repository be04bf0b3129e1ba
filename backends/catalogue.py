"""Reading one provider's part of the price catalogue, which is CSV."""

import csv
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from backends.matching import MIB_PER_GB
from backends.offers import Gpu, Hardware, PriceRow
from backends.resources import CpuArch, GpuVendor

MAX_GPUS = 8192  # The largest TPU slices come close.
MAX_AMOUNT = 10**8
WAY_OUT = "The server's `DSTACKD_CATALOGUE_URL` can name another source."

_REQUIRED = ("instance_name", "location", "price", "cpu", "memory", "gpu_count", "spot")
_HARDWARE = ("cpu", "memory", "disk_size", "cpu_arch", "gpu_count", "gpu_vendor", "gpu_name", "gpu_memory")
_NAME = re.compile(r"[ -~]{1,100}")
_BRANDS = re.compile(r"^((nvidia|tesla|geforce|amd|instinct|tpu)[ -]+)+", re.IGNORECASE)

# By the names that dstack gives NVIDIA's GPUs. A GeForce card goes by its series.
_COMPUTE_CAPABILITIES = {
    (3, 7): "K80",
    (5, 2): "M60",
    (6, 0): "P100",
    (6, 1): "P4|P40",
    (7, 0): "V100",
    (7, 5): r"T4G?|RTX[4568]000|RTX20[6-8]0\w*",
    (8, 0): "A30|A100",
    (8, 6): r"A2|A10G?|A16|A40|(RTX)?A[2-6][05]00|RTX30[5-9]0\w*",
    (8, 9): r"L4|L40S?|RTX\d+Ada|RTX40[5-9]0\w*",
    (9, 0): "G?H[12]00(NVL)?",
    (10, 0): "G?B200",
    (10, 3): "G?B300",
    (12, 0): r"RTXPRO\w+|RTX50[5-9]0\w*",
}


class BrokenCatalogue(Exception):
    """The message completes "the price catalogue ...", and holds no secret."""


@dataclass
class PriceList:
    rows: list[PriceRow] = field(default_factory=list)
    skipped: int = 0
    first_flaw: str = ""

    def __iter__(self) -> Iterator[PriceRow]:
        return iter(self.rows)

    def __len__(self) -> int:
        return len(self.rows)


def read_rows(text: str) -> PriceList:
    """A bad row is skipped and counted. Raises `BrokenCatalogue` if the header will not do."""
    header, *lines = text.removeprefix("\ufeff").splitlines() or [""]
    delimiter = max(",;\t", key=header.count)
    columns = [name.strip(' "').lower() for name in header.split(delimiter)]
    if missing := [name for name in _REQUIRED if name not in columns]:
        raise BrokenCatalogue(f"lacks these columns in its first line: {', '.join(missing)}")
    prices, hardware_of = PriceList(), cache(_read_hardware)
    for number, line in enumerate(lines, start=2):
        if not line.strip(delimiter + " "):
            continue
        try:
            # A reader for each line, so that a stray quote spoils no other.
            cells = next(csv.reader([line], delimiter=delimiter))
            if len(cells) != len(columns):
                raise ValueError(f"it has {len(cells)} cells, not {len(columns)}")
            row = dict(zip(columns, map(str.strip, cells), strict=True))
            prices.rows.append(_read_row(row, hardware_of(*[row.get(name, "") for name in _HARDWARE])))
        except (ValueError, csv.Error) as flaw:
            prices.skipped += 1
            prices.first_flaw = prices.first_flaw or f"line {number}: {flaw}"
    return prices


def _read_row(row: dict[str, str], hardware: Hardware) -> PriceRow:
    if (spot := row["spot"].lower()) not in ("true", "false"):
        raise ValueError("`spot` is neither True nor False")
    return PriceRow(
        instance_type=_name(row["instance_name"], "instance_name"),
        location=_name(row["location"], "location"),
        price=_amount(row["price"], "price"),
        spot=spot == "true",
        hardware=hardware,
        flags=frozenset(row.get("flags", "").split()),
        provider_data=_read_provider_data(row.get("provider_data") or "{}"),
    )


def _read_hardware(
    cpus: str, memory: str, disk: str, arch: str, gpu_count: str, vendor: str, gpu_name: str, gpu_memory: str
) -> Hardware:
    if (count := _count(gpu_count, "gpu_count")) > MAX_GPUS:
        raise ValueError(f"`gpu_count` is over {MAX_GPUS}")
    return Hardware(
        cpus=_count(cpus, "cpu"),
        memory_mib=_mib(memory, "memory"),
        disk_mib=_mib(disk or "0", "disk_size"),
        gpus=(_read_gpu(vendor, gpu_name, gpu_memory),) * count if count else (),
        arch=CpuArch(arch.lower()[:20] or CpuArch.X86),
    )


def compute_capability(name: str) -> tuple[int, int] | None:
    """Of an NVIDIA GPU, named without its brand."""
    known = (it for it, names in _COMPUTE_CAPABILITIES.items() if re.fullmatch(names, name, re.IGNORECASE))
    return next(known, None)


def _read_gpu(vendor: str, name: str, memory: str) -> Gpu:
    implied = GpuVendor.GOOGLE if name.startswith("tpu-") else GpuVendor.NVIDIA
    maker = GpuVendor(vendor.lower()[:20] or implied)
    name = _BRANDS.sub("", _name(name, "gpu_name")).replace(" ", "")
    capability = compute_capability(name) if maker is GpuVendor.NVIDIA else None
    return Gpu(maker, name, _mib(memory, "gpu_memory"), capability)


@lru_cache(maxsize=1024)
def _read_provider_data(text: str) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict):
        raise ValueError("`provider_data` is not a JSON object")
    return data


def _name(text: str, column: str) -> str:
    if not _NAME.fullmatch(text):
        raise ValueError(f"`{column}` is not 1 to 100 plain characters")
    return text


def _amount(text: str, column: str) -> float:
    try:
        amount = float(text)
    except ValueError:
        amount = math.nan
    if not 0 <= amount <= MAX_AMOUNT:
        raise ValueError(f"`{column}` is not a number from 0 to {MAX_AMOUNT:,}")
    return amount


def _count(text: str, column: str) -> int:
    if not (amount := _amount(text, column)).is_integer():
        raise ValueError(f"`{column}` is not a whole number")
    return int(amount)


def _mib(gigabytes: str, column: str) -> int:
    return round(_amount(gigabytes, column) * MIB_PER_GB)
