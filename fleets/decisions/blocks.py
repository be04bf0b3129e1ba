"""How an instance splits into blocks, and which of them a job needs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from backends.matching import hardware_mismatch
from backends.offers import Hardware
from backends.resources import ResourcesSpec

Blocks = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """Blocks are numbered from 0. With more blocks than CPUs they share CPUs; they never share a GPU."""

    hardware: Hardware
    total: int

    @property
    def all_blocks(self) -> Blocks:
        return tuple(range(self.total))

    def gpu_positions(self, blocks: Collection[int]) -> list[int]:
        return [
            position for block in sorted(blocks) for position in self._part(block, len(self.hardware.gpus))
        ]

    def cpu_positions(self, blocks: Collection[int]) -> list[int]:
        parts = [self._part(block, self.hardware.cpus) for block in blocks]
        return sorted({position for part in parts for position in part or [part.start]})

    def share(self, blocks: Collection[int]) -> Hardware:
        """What a job on these blocks counts as having. A block counts as at least one CPU."""
        return replace(
            self.hardware,
            cpus=sum(len(self._part(block, self.hardware.cpus)) or 1 for block in blocks),
            memory_mib=self.hardware.memory_mib * len(blocks) // self.total,
            gpus=tuple(self.hardware.gpus[position] for position in self.gpu_positions(blocks)),
        )

    def fewest_blocks(self, wanted: ResourcesSpec, free: Sequence[int]) -> Blocks | None:
        """The fewest of the `free` blocks that meet the needs. Where only some have a GPU, it is spared."""
        needs_gpu = wanted.gpu is not None and bool(wanted.gpu.count.min)
        gpus = len(self.hardware.gpus)
        best_first = sorted(free, key=lambda block: len(self._part(block, gpus)), reverse=needs_gpu)
        for count in range(1, len(best_first) + 1):
            if hardware_mismatch(wanted, self.share(best_first[:count])) is None:
                return tuple(sorted(best_first[:count]))
        return None

    def _part(self, block: int, amount: int) -> range:
        return range(block * amount // self.total, (block + 1) * amount // self.total)


def decide_total_blocks(hardware: Hardware, requested: int | None) -> int:
    """None asks for as many as make sense: one for each GPU, or else for each CPU."""
    return requested or len(hardware.gpus) or hardware.cpus


def why_not_equal(gpus: int, requested: int | None) -> str | None:
    if requested and gpus % requested:
        return f"Its {gpus} GPUs cannot be split into {requested} equal `blocks`."
    return None
