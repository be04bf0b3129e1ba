"""A workload as the body of a request to create its container."""

from __future__ import annotations

from pathlib import PurePosixPath
from typing import Any

from ..code.delivery import Layout
from ..environment import DEFAULT_PATH, expand
from ..folder import WorkloadFolder
from ..protocol import Container, Workload
from ..provisions import container_environment, cpu_numbers, provide_files
from ..runtime import StartFailed
from ..terminal import COLUMNS, ROWS
from ..volumes.mounts import mount_point
from .devices import device_settings, gpu_variables
from .images import Image
from .naming import container_labels
from .reference import parse_reference

_FILES = PurePosixPath("/.dstackd/files")


def describe_container(
    workload: Workload, container: Container, folder: WorkloadFolder, image: Image, layout: Layout
) -> dict[str, Any]:
    """Also writes the files that it mounts."""
    base = {
        **container_environment(workload, image.env, layout),
        **provide_files(workload, folder, seen_as=_FILES, path=image.env.get("PATH", DEFAULT_PATH)),
    }
    return {
        "Image": str(parse_reference(container["image"])),
        "Entrypoint": workload["argv"] or None,  # With an entrypoint given, the image's command is dropped.
        "User": container["user"] or "",
        "WorkingDir": str(layout.cwd),
        "Env": _environment(workload, container, base),
        "Labels": container_labels(folder),
        "Tty": True,
        "Healthcheck": {"Test": ["NONE"]},  # Nobody would read it, and a stop would wait for its processes.
        "ExposedPorts": {key: {} for key in published_ports(container)},
        "HostConfig": {
            **_host_settings(container, folder),
            **_limits(workload, container),
            **device_settings(workload),
        },
    }


def published_ports(container: Container) -> dict[str, int]:
    """By the engine's name for each."""
    return {f"{port}/tcp": port for port in container["ports"] if container["network"] == "bridge"}


def container_layout(workload: Workload, image: Image, home: str) -> Layout:
    of_image = Layout(PurePosixPath("/", image.working_dir), PurePosixPath("/", home))
    return of_image._replace(cwd=of_image.resolve(workload["working_dir"] or ""))


def _environment(workload: Workload, container: Container, base: dict[str, str]) -> list[str]:
    fixed = {
        **gpu_variables(workload, privileged=container["privileged"]),
        "TINI_KILL_PROCESS_GROUP": "1",  # Docker's init then passes a signal on to more than its one child.
    }
    templates = {name: text for name, text in workload["env"].items() if name not in fixed}
    base = {**base, **fixed}
    entries = [f"{name}={value}" for name, value in {**base, **expand(templates, base)}.items()]
    if any("\0" in entry for entry in entries):  # The engine's own refusal would quote the value.
        raise StartFailed("An environment variable of the job holds a NUL character.")
    return entries


def _host_settings(container: Container, folder: WorkloadFolder) -> dict[str, Any]:
    # Nothing of the job's folder is writable: the agent could not remove what a container's root left.
    files = {"Type": "bind", "Source": str(folder.files), "Target": str(_FILES), "ReadOnly": True}
    volumes = [
        {"Type": "bind", "Source": str(mount_point(folder, volume["source"])), "Target": volume["target"]}
        for volume in container.get("volumes", ())
    ]
    return {
        "Init": True,
        "LogConfig": {"Type": "none"},
        "ConsoleSize": [ROWS, COLUMNS],
        "Privileged": container["privileged"],
        "NetworkMode": container["network"],
        "PortBindings": {
            key: [{"HostIp": "127.0.0.1", "HostPort": ""}] for key in published_ports(container)
        },
        "Mounts": [files, *volumes],
        # Unlike `Mounts`, these have the engine create a missing source, wherever it is.
        "Binds": [f"{mount['source']}:{mount['target']}:rw" for mount in container["mounts"]],
    }


def _limits(workload: Workload, container: Container) -> dict[str, Any]:
    cpus = [] if workload["cpus"] is None else cpu_numbers(workload["cpus"])
    return {
        "CpusetCpus": ",".join(map(str, cpus)),
        "Memory": container["memory_bytes"] or 0,
        "MemorySwap": container["memory_bytes"] or 0,  # Memory and swap together, so no swap.
        "ShmSize": container["shm_bytes"] or 0,
    }
