"""Finding the block device of a disk that the provider has attached."""

from __future__ import annotations

from pathlib import Path

from ..control import Switchboard
from ..polling import deadline_in, is_due
from ..protocol import Device
from ..runtime import pause_unless_told
from .as_root import VolumeError

_LOOK_SECONDS = 0.1

_BLOCK_DEVICES = Path("/sys/class/block")


def await_disk(device: Device, switchboard: Switchboard) -> Path:
    give_up_at = deadline_in(device["wait_seconds"])
    while True:
        for pattern in device["paths"]:
            # A pattern may match several names of one disk, and those of its partitions.
            paths = {path.resolve() for path in Path("/").glob(pattern.lstrip("/"))}
            disks = sorted(path for path in paths if path.is_block_device() and not _is_partition(path))
            if len(disks) > 1:
                raise VolumeError(f"{pattern} names several disks: {', '.join(map(str, disks))}")
            if disks:
                return disks[0]
        if is_due(give_up_at):
            places = " or ".join(device["paths"])
            raise VolumeError(f"its disk has not shown up as {places} in {device['wait_seconds']:g} s")
        pause_unless_told(switchboard, deadline_in(_LOOK_SECONDS))


def partitions_of(disk: Path) -> list[Path]:
    return sorted(
        disk.with_name(mark.parent.name) for mark in _BLOCK_DEVICES.glob(f"{disk.name}/*/partition")
    )


def _is_partition(path: Path) -> bool:
    return (_BLOCK_DEVICES / path.name / "partition").exists()
