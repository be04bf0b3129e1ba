"""The hardware that a run or a fleet asks for. Sizes are in GB of 1024 MB, as on the wire."""

from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from dstackd.core.specs.base import ShorthandSpec, Spec
from dstackd.core.specs.scalars import MAX_COUNT, Count
from dstackd.core.specs.schemas import NULL, NUMBER, TEXT, JsonSchema, Shorthand, text_like

T = TypeVar("T", int, float)

_GB_IN = {"mb": 1 / 1024, "gb": 1, "tb": 1024}


class Range(ShorthandSpec, Generic[T]):
    """Includes both ends; a missing end is open. Shorthand: `2`, `2..8`, `2..` or `..8`."""

    SHORTHAND = (NUMBER, text_like("2", "2..8", "2..", "..8"))

    min: T | None = None
    max: T | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str) and ".." in value:
            low, _, high = value.replace(" ", "").partition("..")
            return {"min": low or None, "max": high or None}
        if isinstance(value, bool) or not isinstance(value, str | int | float | dict | Range):
            raise ValueError("Expected an amount, or a range such as `2..8`, `2..` or `..8`")
        return {"min": value, "max": value} if isinstance(value, str | int | float) else value

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        ends = [end for end in (self.min, self.max) if end is not None]
        if not ends:
            raise ValueError("A range needs a minimum, a maximum or both")
        if ends[0] > ends[-1]:
            raise ValueError("The range's minimum is above its maximum. Swap them")
        if ends[0] < 0 or ends[-1] > MAX_COUNT:
            raise ValueError(f"An amount must be between 0 and {MAX_COUNT:,}")
        return self

    def __contains__(self, amount: float) -> bool:
        return (self.min is None or self.min <= amount) and (self.max is None or amount <= self.max)

    def __str__(self) -> str:
        low, high = ("" if end is None else str(end).removesuffix(".0") for end in (self.min, self.max))
        return low if low == high else f"{low}..{high}"


def _to_gigabytes(size: Any) -> Any:
    if not isinstance(size, str | bool):
        return size
    text = str(size).replace(" ", "").lower()
    number, unit = (text[:-2], text[-2:]) if text[-2:] in _GB_IN else (text, "gb")
    try:
        return float(number) * _GB_IN[unit]
    except ValueError:
        raise ValueError("Write a size as a number with MB, GB or TB, such as `24GB`") from None


def _to_range_of_gigabytes(value: Any) -> Any:
    ends = Range.expand(value)
    return {end: _to_gigabytes(size) for end, size in ends.items()} if isinstance(ends, dict) else ends


def _ends(*forms: JsonSchema) -> JsonSchema:
    end = {"anyOf": [NUMBER, *forms, NULL]}
    return {"type": "object", "properties": {"min": end, "max": end}, "additionalProperties": False}


_SIZE = text_like("512MB", "24GB", "1TB")

Memory = Annotated[float, Field(ge=0, le=MAX_COUNT), BeforeValidator(_to_gigabytes), Shorthand(_SIZE)]
MemoryRange = Annotated[Range[float], BeforeValidator(_to_range_of_gigabytes), Shorthand(_ends(_SIZE))]


class CpuArch(StrEnum):
    X86 = "x86"
    ARM = "arm"


class GpuVendor(StrEnum):
    NVIDIA = "nvidia"
    AMD = "amd"
    GOOGLE = "google"
    INTEL = "intel"
    TENSTORRENT = "tenstorrent"


_VENDOR_NAMES = {vendor.value: vendor for vendor in GpuVendor} | {
    "tpu": GpuVendor.GOOGLE,
    "tt": GpuVendor.TENSTORRENT,
}


def _fold_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _to_vendor(value: Any) -> Any:
    return _VENDOR_NAMES.get(value.lower(), value) if isinstance(value, str) else value


def _to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _drop_tpu_prefix(name: str) -> str:
    # Every repeat goes, or the client would drop one more each time it read the spec.
    while name.startswith("tpu-"):
        name = name.removeprefix("tpu-")
    return name


def _to_major_and_minor(value: Any) -> Any:
    parts = str(value).strip().split(".") if isinstance(value, str | float) else value
    if not isinstance(parts, list | tuple) or len(parts) != 2:
        raise ValueError("Write a compute capability as major and minor version, such as `7.5`")
    return parts


def _sort_parts(text: str, field_of: Callable[[str], str], *, example: str) -> dict[str, Any]:
    """Split `a:b:c`, whose parts come in any order, into the fields that they look like."""
    fields: dict[str, Any] = {}
    for part in text.replace(" ", "").split(":"):
        if not part:
            raise ValueError(f"A part is empty. Write it like `{example}`")
        field = field_of(part)
        if field in fields:
            raise ValueError(f"Two parts give the `{field}`. Write it like `{example}`")
        fields[field] = part
    return fields


# Defaults skip validation, which would build their models at import.
DEFAULT_CPU_COUNT = Range[int].model_construct(min=2)
DEFAULT_MEMORY = Range[float].model_construct(min=8.0)


class CpuSpec(ShorthandSpec):
    """Shorthand: a range of counts, an architecture, or both, as in `arm:4..8`."""

    SHORTHAND = (NUMBER, text_like("4..8", "arm:4..8"), _ends())

    arch: Annotated[CpuArch, BeforeValidator(_fold_case), Shorthand(text_like("ARM"))] | None = None
    count: Range[int] = DEFAULT_CPU_COUNT

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return _sort_parts(
                value, lambda part: "arch" if part[0].isalpha() else "count", example="arm:4..8"
            )
        # Older clients send a bare range unless the architecture is ARM.
        is_range = isinstance(value, dict) and value and value.keys() <= {"min", "max"}
        return {"count": value} if is_range or isinstance(value, int | float | Range) else value


def _gpu_field_of(part: str) -> str:
    if part.lower() in _VENDOR_NAMES:
        return "vendor"
    if part[0].isalpha():
        return "name"
    return "memory" if any(character.isalpha() for character in part) else "count"


_GpuName = Annotated[str, AfterValidator(_drop_tpu_prefix), Shorthand(NUMBER)]
_ComputeCapability = Annotated[
    tuple[Count, Count], BeforeValidator(_to_major_and_minor), Shorthand(text_like("7.5"), NUMBER)
]


class GpuSpec(ShorthandSpec):
    """Shorthand: any of vendor, names, memory of each and count, as in `nvidia:A100,H100:80GB:2..8`."""

    SHORTHAND = (NUMBER, text_like("H100:8", "24GB..", "nvidia:A100,H100:80GB:2..8"))

    vendor: (
        Annotated[GpuVendor, BeforeValidator(_to_vendor), Shorthand(text_like("NVIDIA", "tpu"))] | None
    ) = None
    name: Annotated[list[_GpuName], BeforeValidator(_to_list), Shorthand(TEXT, NUMBER)] | None = None
    count: Range[int] = Range[int].model_construct(min=1)
    memory: MemoryRange | None = None
    total_memory: MemoryRange | None = None
    compute_capability: _ComputeCapability | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return {"count": value} if isinstance(value, int | float) else value
        fields = _sort_parts(value, _gpu_field_of, example="A100,H100:80GB:2")
        if "name" in fields:
            fields["name"] = fields["name"].split(",")
            if "" in fields["name"]:
                raise ValueError("A GPU name is empty. Remove the extra comma")
        return fields


class DiskSpec(ShorthandSpec):
    """Shorthand: the size."""

    SHORTHAND = (NUMBER, text_like("100GB..", "1TB"))

    size: MemoryRange

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"size": value} if isinstance(value, str | int | float) else value


DEFAULT_GPU = GpuSpec.model_construct(count=Range[int].model_construct(min=0))
DEFAULT_DISK = DiskSpec.model_construct(size=Range[float].model_construct(min=100.0))


class ResourcesSpec(Spec):
    cpu: CpuSpec = CpuSpec.model_construct()
    memory: MemoryRange = DEFAULT_MEMORY
    shm_size: Memory | None = None
    gpu: GpuSpec | None = DEFAULT_GPU  # Older clients send null where newer ones send the default.
    disk: DiskSpec | None = DEFAULT_DISK


DEFAULT_RESOURCES = ResourcesSpec.model_construct()
