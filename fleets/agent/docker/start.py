"""From a workload to its running container."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

from ..code.delivery import deliver_code
from ..control import Switchboard
from ..folder import WorkloadFolder
from ..protocol import Container, Workload
from ..runtime import StartFailed, await_clearance, quote, wait_unless_told
from ..volumes.mounts import mount_volumes
from .accounts import find_home, find_owner
from .container import RunningContainer
from .copying import ContainerDestination
from .description import container_layout, describe_container, published_ports
from .engine import Engine, EngineError
from .images import Image, obtain_image
from .naming import container_name, container_path
from .reference import Reference, parse_reference
from .removal import sweep, try_to_remove

_PULL_STALL_SECONDS = 600
_CREATE_SECONDS = 300  # The engine may have to copy much of the image into a volume.
_PORT_COMPLAINTS = ("port is already allocated", "address already in use", "all ports are allocated")


def start_container(
    workload: Workload, container: Container, folder: WorkloadFolder, switchboard: Switchboard
) -> RunningContainer:
    """Return once it runs, or raise `StartFailed` and leave no container. Volumes stay mounted."""
    reference = parse_reference(container["image"])
    image = _obtain_image(reference, container, folder, switchboard)
    mount_volumes(workload, container, folder, switchboard)
    try:
        # Not interrupted by a stop: a creation that is abandoned could land after the removal.
        engine = Engine(seconds=_CREATE_SECONDS)
        home = find_home(engine, folder, reference, image, container["user"])
        layout = container_layout(workload, image, home)
        description = describe_container(workload, container, folder, image, layout)
        engine.call("POST", "/containers/create", {"name": container_name(folder.allocation_id)}, description)
        if workload["code"]:
            engine = Engine(seconds=_CREATE_SECONDS, waiter=partial(wait_unless_told, switchboard))
            owner = find_owner(engine, folder.allocation_id, image, container["user"])
            path = container_path(folder.allocation_id)
            destination = ContainerDestination(engine, path, container, layout, owner)
            deliver_code(workload["code"], destination, folder, switchboard)
        await_clearance(switchboard)
        return RunningContainer(folder, published_ports(container), container["memory_bytes"])
    except EngineError as error:
        try_to_remove(folder.allocation_id)
        is_about_ports = any(words in str(error) for words in _PORT_COMPLAINTS)
        message = f"Cannot start the container: {_in_words(error, container)}."
        raise StartFailed(message, "ports_taken" if is_about_ports else "no_container") from None
    except (StartFailed, OSError):
        try_to_remove(folder.allocation_id)
        raise


def _obtain_image(
    reference: Reference, container: Container, folder: WorkloadFolder, switchboard: Switchboard
) -> Image:
    def announce_pull() -> None:
        folder.record_pull()
        switchboard.announce()

    engine = Engine(seconds=_PULL_STALL_SECONDS, waiter=partial(wait_unless_told, switchboard))
    with suppress(EngineError):  # A leftover may hold the GPUs, or the room for the image.
        sweep(engine, folder.state_path)
    try:
        return obtain_image(engine, reference, container["login"], announce_pull)
    except EngineError as error:
        message = f"Cannot pull the image {quote(container['image'])}: {_in_words(error, container)}."
        raise StartFailed(message, "no_container") from None


def _in_words(error: EngineError, container: Container) -> str:
    """The engine passes on whatever a registry says."""
    text = str(error)
    if container["login"] and container["login"]["password"]:
        text = text.replace(container["login"]["password"], "***")
    return "".join(character if character.isprintable() else " " for character in text[:1000]).strip()
