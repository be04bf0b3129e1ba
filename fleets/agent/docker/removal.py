"""Removing containers, including those whose supervisor could not."""

from __future__ import annotations

import json
import time
from contextlib import suppress
from pathlib import Path

from ..control import Switchboard
from ..detach import run_detached
from ..folder import WorkloadFolder
from ..polling import deadline_in, is_due
from ..state import StateDir, is_uuid
from ..volumes.mounts import unmount_volumes
from .engine import Engine, EngineError, EngineRefused
from .naming import ALLOCATION_LABEL, STATE_LABEL, container_path

_REMOVAL_SECONDS = 300  # A job may have left millions of files.
_RETRY_SECONDS = 0.1


def remove_container(engine: Engine, allocation_id: str) -> None:
    """Kill it and remove it with its anonymous volumes, if it exists."""
    give_up_at = deadline_in(engine.seconds)
    while True:
        try:
            engine.command("DELETE", container_path(allocation_id), {"force": "true", "v": "true"})
            return
        except EngineRefused as error:
            if error.status == 404:
                return
            if error.status != 409 or is_due(give_up_at):  # 409: somebody else is removing it.
                raise
        time.sleep(_RETRY_SECONDS)


def try_to_remove(allocation_id: str) -> None:
    """If the engine is away, the container is left to a later sweep."""
    with suppress(EngineError):
        remove_container(Engine(seconds=_REMOVAL_SECONDS), allocation_id)


def launch_removal(folder: WorkloadFolder) -> None:
    """Fork a process that holds a dead supervisor's line open until it has cleared up after it."""

    def clear_up() -> None:
        try_to_remove(folder.allocation_id)
        unmount_volumes(folder)

    switchboard = Switchboard(folder.path)
    try:
        run_detached(clear_up, keep_fds=switchboard.fds())
    finally:
        switchboard.close()


def sweep(engine: Engine, state_path: Path) -> None:
    """Remove this state directory's containers whose workloads are over. A folder precedes its container."""
    query = {"all": "true", "filters": json.dumps({"label": [f"{STATE_LABEL}={state_path}"]})}
    for container in engine.call("GET", "/containers/json", query) or ():
        allocation_id = container["Labels"].get(ALLOCATION_LABEL, "")
        folder = StateDir(state_path).folder(allocation_id)
        if is_uuid(allocation_id) and (not folder.path.exists() or folder.read_outcome()):
            with suppress(EngineRefused):  # One that is stuck must not keep the others, or new jobs, waiting.
                remove_container(engine, allocation_id)


def launch_sweep(state_path: Path) -> None:
    """In another process, so that a slow engine does not hold up the agent."""
    with suppress(OSError):  # With no process to spare, it waits for the next container's start.
        run_detached(lambda: sweep(Engine(), state_path))
