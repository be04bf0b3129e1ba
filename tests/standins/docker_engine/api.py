"""The operations that the stand-in has, each named after its id in Docker's API description."""

import base64
import json
import re
import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from .container import Container
from .description import Violation
from .execution import Execution
from .files import host_account
from .messages import Answer, Hijack, Refusal, Request, Stream
from .registry import Store

RAW_STREAM = "application/vnd.docker.raw-stream"
CACHE_BYTES = 1024 * 1024  # Said to be reclaimable, on top of what the processes use.


def _number(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


class Api:
    def __init__(self, folder: Path, oldest_version: str) -> None:
        self.folder = folder
        self.has_live_restore = False
        self._oldest, self._newest = oldest_version, max(oldest_version, "1.41", key=_number)
        self._store = Store(folder)
        self._containers: dict[str, Container] = {}
        self._execs: dict[str, Execution] = {}
        self._naming = threading.Lock()
        for name in ("containers", "volumes"):  # It remembers nothing of an earlier run.
            shutil.rmtree(folder / name, ignore_errors=True)
            (folder / name).mkdir(parents=True, exist_ok=True)

    def check_version(self, version: str | None) -> None:
        if version and _number(version) < _number(self._oldest):
            raise Refusal(
                400,
                f"client version {version} is too old. Minimum supported API version is {self._oldest}, "
                "please upgrade your client to a newer version",
            )
        if version and _number(version) > _number(self._newest):
            message = f"client version {version} is too new. Maximum supported API version is {self._newest}"
            raise Refusal(400, message)

    def operation(self, operation_id: str) -> Callable[..., Answer | Stream | Hijack]:
        if operation := getattr(self, re.sub("(?<=.)([A-Z])", r"_\1", operation_id).lower(), None):
            return operation
        raise Violation(f"the stand-in has no {operation_id}")

    def kill_all(self) -> None:
        for container in list(self._containers.values()):
            with suppress(Refusal):
                container.send_signal(signal.SIGKILL)

    def system_ping(self, request: Request) -> Stream:
        return Stream(iter([b"OK"]), "text/plain")

    def system_version(self, request: Request) -> Answer:
        return Answer(200, {"Version": "20.10.24", "ApiVersion": self._newest, "MinAPIVersion": self._oldest})

    def system_info(self, request: Request) -> Answer:
        return Answer(200, {"LiveRestoreEnabled": self.has_live_restore})

    def volume_list(self, request: Request) -> Answer:
        return Answer(200, {"Volumes": [{"Name": path.name} for path in self.folder.glob("volumes/*")]})

    def image_inspect(self, request: Request, name: str) -> Answer:
        return Answer(200, {"Config": self._store.find(name).config})

    def image_create(self, request: Request) -> Stream:
        if not request.query.get("tag"):
            raise Violation("without a tag, Docker pulls them all")
        return Stream(
            self._store.pull(request.query["fromImage"], request.query["tag"], request.registry_auth)
        )

    def container_list(self, request: Request) -> Answer:
        wanted = json.loads(request.query.get("filters", "{}")).get("label", [])
        found = []
        for each in list(self._containers.values()):
            labels = each.config.get("Labels", {})
            matches = {*labels, *(f"{key}={value}" for key, value in labels.items())}.issuperset(wanted)
            if matches and (request.flag("all") or each.state["Running"]):
                names, status = [f"/{each.name}"], each.state["Status"]
                found.append({"Id": each.id, "Names": names, "Labels": labels, "State": status})
        return Answer(200, found)

    def container_create(self, request: Request) -> Answer:
        name, image = request.query["name"], self._store.find(request.body["Image"])
        _check_settings(request.body)
        with self._naming:
            if other := self._containers.get(name):
                raise Refusal(
                    409,
                    f'Conflict. The container name "/{name}" is already in use by container "{other.id}". '
                    "You have to remove (or rename) that container to be able to reuse that name.",
                )
            container = self._containers[name] = Container(name, request.body, image, self.folder)
        return Answer(201, {"Id": container.id, "Warnings": []})

    def container_inspect(self, request: Request, name: str) -> Answer:
        found = self._find(name)
        settings = {"Config": found.config, "HostConfig": found.host_config}
        state = {"State": dict(found.state), "NetworkSettings": {"Ports": found.ports()}}
        execs = [each for each in list(self._execs.values()) if each.container is found]
        state["ExecIDs"] = [each.id for each in execs if not each.is_over] or None
        return Answer(200, {"Id": found.id, "Name": f"/{found.name}", **settings, **state})

    def container_archive_info(self, request: Request, name: str) -> Answer:
        with self._finding_file(request, name) as (container, path):
            stat = base64.b64encode(json.dumps(container.files.describe(path)).encode())
        return Answer(200, headers={"X-Docker-Container-Path-Stat": stat.decode()})

    def container_archive(self, request: Request, name: str) -> Stream:
        headers = self.container_archive_info(request, name).headers
        with self._finding_file(request, name) as (container, path):
            return Stream(iter([container.files.pack(path)]), "application/x-tar", headers)

    def put_container_archive(self, request: Request, name: str) -> Answer:
        with self._finding_file(request, name) as (container, path):
            user, keeps_kinds = container.config.get("User"), request.flag("noOverwriteDirNonDir")
            owner = host_account(user) if user and request.flag("copyUIDGID") else None
            container.files.unpack(path, request.body, keeps_kinds=keeps_kinds, owner=owner)
        return Answer(200)

    def container_attach(self, request: Request, name: str) -> Stream:
        container = self._find(name)
        is_wanted = request.flag("stream") and request.flag("stdout")
        return Stream(container.attach() if is_wanted else iter(()), RAW_STREAM)

    def container_start(self, request: Request, name: str) -> Answer:
        container = self._find(name)
        if container.sandbox or not (container.config.get("Tty") and container.host_config.get("Init")):
            raise Violation("the stand-in starts a container only once, with a terminal and an init")
        container.start()
        return Answer(204)

    def container_resize(self, request: Request, name: str) -> Answer:
        self._find(name).resize(int(request.query["h"]), int(request.query["w"]))
        return Answer(200)

    def container_wait(self, request: Request, name: str) -> Stream:
        container, condition = self._find(name), request.query.get("condition", "not-running")

        def outcome() -> Iterator[Any]:
            if condition != "not-running" or container.state["Running"]:
                (container.removed if condition == "removed" else container.exited).wait()
            yield {"StatusCode": container.state["ExitCode"], "Error": None}

        return Stream(outcome())

    def container_kill(self, request: Request, name: str) -> Answer:
        self._find(name).send_signal(signal.Signals[request.query.get("signal", "SIGKILL")])
        return Answer(204)

    def container_top(self, request: Request, name: str) -> Answer:
        if request.query.get("ps_args") != "-eo pid,stat":
            raise Violation("the stand-in's ps knows only -eo pid,stat")
        rows = [[str(each.pid), each.state] for each in self._find(name).running().processes()]
        return Answer(200, {"Titles": ["PID", "STAT"], "Processes": rows})

    def container_stats(self, request: Request, name: str) -> Answer:
        container = self._find(name)
        processes = container.sandbox.processes() if container.sandbox else []
        used = sum(each.memory_bytes for each in processes)
        memory = {"usage": used + CACHE_BYTES, "stats": {"inactive_file": CACHE_BYTES}} if processes else {}
        cpu = {"cpu_usage": {"total_usage": int(sum(each.cpu_seconds for each in processes) * 1e9)}}
        return Answer(200, {"cpu_stats": cpu, "memory_stats": memory})

    def container_exec(self, request: Request, name: str) -> Answer:
        execution = Execution(self._find(name), request.body)
        self._execs[execution.id] = execution
        return Answer(201, {"Id": execution.id})

    def exec_start(self, request: Request, exec_id: str) -> Hijack:
        execution = self._find_exec(exec_id)
        if request.body is None:
            raise Refusal(400, "got EOF while reading request body")
        if request.body.get("Detach"):
            raise Violation("the stand-in starts no exec detached")
        execution.container.running()
        return Hijack(partial(execution.serve, is_framed=not request.body.get("Tty")), RAW_STREAM)

    def exec_resize(self, request: Request, exec_id: str) -> Answer:
        self._find_exec(exec_id).resize(int(request.query["h"]), int(request.query["w"]))
        return Answer(200)

    def exec_inspect(self, request: Request, exec_id: str) -> Answer:
        return Answer(200, dict(self._find_exec(exec_id).state))

    def container_delete(self, request: Request, name: str) -> Answer:
        container = self._find(name)
        if container.state["Running"] and not request.flag("force"):
            raise Refusal(409, f"You cannot remove a running container {container.id}.")
        container.remove(with_volumes=request.flag("v"))
        self._containers.pop(container.name, None)
        container.removed.set()
        return Answer(204)

    @contextmanager
    def _finding_file(self, request: Request, name: str) -> Iterator[tuple[Container, str]]:
        container, path = self._find(name), request.query["path"]
        if not path:
            raise Refusal(400, "bad parameter: path cannot be empty")
        try:
            container.files.mount()
            yield container, path
        except FileNotFoundError:
            raise Refusal(404, f"Could not find the file {path} in container {name}") from None
        except OSError as error:
            raise Refusal(500, f"lstat {path}: {error.strerror.lower()}") from None

    def _find_exec(self, exec_id: str) -> Execution:
        execution = self._execs.get(exec_id)
        if execution is None or execution.container.removed.is_set():
            raise Refusal(404, f"No such exec instance: {exec_id}")
        return execution

    def _find(self, name: str) -> Container:
        for container in list(self._containers.values()):
            if name in (container.name, container.id):
                return container
        raise Refusal(404, f"No such container: {name}")


def _check_settings(body: Any) -> None:
    """What Docker's daemon refuses though the description allows it."""
    host_config = body.get("HostConfig", {})
    if not body.get("WorkingDir", "/").startswith("/"):
        message = f"the working directory '{body['WorkingDir']}' is invalid, it needs to be an absolute path"
        raise Refusal(400, message)
    if 0 < host_config.get("Memory", 0) < 6 * 1024 * 1024:
        raise Refusal(400, "Minimum memory limit allowed is 6MB")
    for bind in host_config.get("Binds", []):
        if not re.fullmatch("/[^:]*:/[^:]+:rw", bind):
            raise Refusal(400, f"invalid volume specification: '{bind}'")
    for source in (mount["Source"] for mount in host_config.get("Mounts", [])):
        if not Path(source).exists():
            message = f'invalid mount config for type "bind": bind source path does not exist: {source}'
            raise Refusal(400, message)
