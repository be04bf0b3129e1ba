"""A workload's volumes on its host.

Each workload has mount points of its own. The kernel shares a file system between its mounts and closes it
with the last, so nobody counts users. They are far from the agent's folder, and only ever meet `rmdir`.
"""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path

from ..control import Switchboard
from ..folder import WorkloadFolder
from ..protocol import Container, Device, Workload
from ..runtime import StartFailed, lock_unless_told, quote
from ..state import is_uuid
from . import as_root
from .as_root import VolumeError
from .devices import await_disk
from .file_systems import provide_file_system

_ROOT = Path("/run/dstackd-volumes")


def mount_point(folder: WorkloadFolder, volume_id: str) -> Path:
    return _ROOT / f"{folder.allocation_id}.{volume_id}"


def mount_volumes(
    workload: Workload, container: Container, folder: WorkloadFolder, switchboard: Switchboard
) -> None:
    """Raises `StartFailed`. Whether or not it does, `unmount_volumes` must follow."""
    targets = {volume["source"]: volume["target"] for volume in container.get("volumes", ())}
    for volume_id, target in targets.items():
        try:
            device = workload.get("devices", {}).get(volume_id)
            if device is None or not is_uuid(volume_id):
                raise VolumeError("the server has named no disk for it")
            _mount(volume_id, device, folder, switchboard)
        except VolumeError as error:
            raise StartFailed(
                f"Cannot mount the volume at {quote(target)}: {error}.", "volume_error"
            ) from None


def unmount_volumes(folder: WorkloadFolder) -> str:
    """Return what went wrong, if anything did."""
    problem = ""
    for point in _mount_points(folder):
        try:
            if os.path.ismount(point):
                _unmount(point)
        except VolumeError as error:
            problem = f"A volume could not be unmounted, so its latest writes may be lost: {error}."
        with suppress(VolumeError):
            as_root.run("rmdir", str(point))
    return problem


def _mount_points(folder: WorkloadFolder) -> list[Path]:
    try:
        return [point for point in _ROOT.iterdir() if point.stem == folder.allocation_id]
    except OSError:  # No volume has been mounted here since the boot.
        return []


def _mount(volume_id: str, device: Device, folder: WorkloadFolder, switchboard: Switchboard) -> None:
    disk, point = await_disk(device, switchboard), mount_point(folder, volume_id)
    with (folder.state_path / f"volume-{volume_id}.lock").open("a") as lock:
        # Of two jobs that find a disk blank, the second would format it under the first.
        lock_unless_told(switchboard, lock.fileno())
        found = provide_file_system(disk, switchboard, is_new=device["is_new"])
        as_root.run("install", "-d", "-m", "755", str(_ROOT), str(point))
        as_root.run("mount", "-t", found.kind, str(found.device), str(point))
        # Told by its content, since whoever formatted it may not have got this far.
        if found.is_ours and _is_empty(point):
            as_root.run("chmod", "777", str(point))


def _is_empty(point: Path) -> bool:
    try:
        return all(path.name == "lost+found" for path in point.iterdir())
    except OSError:  # A job has closed it to others.
        return False


def _unmount(point: Path) -> None:
    try:
        as_root.run("umount", str(point))
    except VolumeError:  # Something on the host has a file open there. It must not keep the job from ending.
        try:
            as_root.run("sync", "--file-system", str(point))
        finally:
            as_root.run("umount", "--lazy", str(point))
