"""One container, from its creation to its removal."""

import fcntl
import os
import queue
import shutil
import signal
import socket
import struct
import subprocess
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from .description import Violation
from .files import Files, Mount
from .messages import Refusal
from .registry import Image
from .sandbox import Sandbox

_BUFFERED_PIECES = 256  # Of up to 4 KiB, as Docker buffers a megabyte for each reader.
SLOW_READER_SECONDS = 2  # How long Docker lets a reader delay the news of an exit.


def in_background(task: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=task, args=arguments, daemon=True)
    thread.start()
    return thread


class Container:
    def __init__(self, name: str, body: dict[str, Any], image: Image, folder: Path) -> None:
        self.id = os.urandom(32).hex()
        self.name = name
        self.host_config = body.pop("HostConfig", {})
        self.env = dict(each.split("=", 1) for each in [*image.config["Env"], *body.get("Env", [])])
        self.config = image.config | {key: value for key, value in body.items() if value}
        self.config["Env"] = [f"{key}={value}" for key, value in self.env.items()]
        if body.get("Entrypoint"):
            self.config["Cmd"] = body.get("Cmd")
        self.state = {"Status": "created", "Running": False, "OOMKilled": False, "Pid": 0, "ExitCode": 0}
        self.root = folder / "containers" / self.id
        self.volumes = {
            target: folder / "volumes" / os.urandom(32).hex() for target in self.config.get("Volumes", {})
        }
        self.sandbox: Sandbox | None = None
        self.exited = threading.Event()
        self.removed = threading.Event()
        self._image = image
        self._readers: list[queue.Queue[bytes]] = []
        self._listeners: dict[str, socket.socket] = {}
        self._terminal = -1
        image.unpack(self.root)
        for path in self.volumes.values():
            path.mkdir(parents=True)
        self.files = Files(self.root, self._mounts())
        Files(self.root, {}).make_folder(self.config.get("WorkingDir", "/"))

    def ports(self) -> dict[str, Any]:
        addresses = {key: listener.getsockname() for key, listener in self._listeners.items()}
        return {key: [{"HostIp": ip, "HostPort": str(port)}] for key, (ip, port) in addresses.items()}

    def running(self) -> Sandbox:
        if not (self.sandbox and self.state["Running"]):
            raise Refusal(409, f"Container {self.id} is not running")
        return self.sandbox

    def attach(self) -> Iterator[bytes]:
        """What was printed before is not shown."""
        reader: queue.Queue[bytes] = queue.Queue(_BUFFERED_PIECES)
        self._readers.append(reader)

        def pieces() -> Iterator[bytes]:
            try:
                yield from iter(reader.get, b"")
            finally:
                self._readers.remove(reader)

        return pieces()

    def start(self) -> None:
        if self._image.start_error:
            raise Refusal(500, self._image.start_error)
        uid, gid = self._identity(self.config.get("User", "0"))
        options = ["--uid", str(uid), "--gid", str(gid), *self._mount_options()]
        if self.host_config.get("NetworkMode") != "host":
            options.append("--unshare-net")
        for key, [binding] in self.host_config.get("PortBindings", {}).items():
            if key in self.config.get("ExposedPorts", {}):
                address = (binding["HostIp"], int(binding["HostPort"] or 0))
                self._listeners[key] = socket.create_server(address)
        started = threading.Event()
        in_background(self._run, options, started)
        started.wait()

    def join(self, config: dict[str, Any], streams: list[int]) -> tuple[subprocess.Popen[bytes], int]:
        """Start an exec. Return a process that ends as it does, and its own pid on the host."""
        has_terminal = bool(config.get("Tty"))
        env = {"TERM": "xterm"} if has_terminal else {}
        order = {
            "argv": config["Cmd"],
            "env": env | self.env | dict(each.split("=", 1) for each in config.get("Env") or ()),
            "cwd": config.get("WorkingDir") or self.config.get("WorkingDir", "/"),
            "identity": self._identity(config.get("User") or self.config.get("User", "0")),
            "has_terminal": has_terminal,
        }
        try:
            return self.running().join(order, streams)
        except OSError as error:
            words = f"exec failed: unable to start container process: {error}"
            raise Refusal(500, f"OCI runtime exec failed: {words}: unknown") from None

    def resize(self, rows: int, columns: int) -> None:
        self.running()
        with suppress(OSError):
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def send_signal(self, number: int) -> None:
        if number == signal.SIGTERM and "TINI_KILL_PROCESS_GROUP" not in self.env:
            raise Violation("the stand-in's init cannot signal its child alone")
        self.running().signal_init(number)
        if number == signal.SIGKILL:
            self.exited.wait()

    def remove(self, *, with_volumes: bool) -> None:
        with suppress(Refusal):
            self.send_signal(signal.SIGKILL)
        for path in [self.root, *(self.volumes.values() if with_volumes else ())]:
            shutil.rmtree(path, ignore_errors=True)

    def _identity(self, user_and_group: str) -> tuple[int, int]:
        user, _, group = user_and_group.partition(":")
        accounts = [line.split(":") for line in (self.root / "etc/passwd").read_text().splitlines()]
        account = next((each for each in accounts if user in (each[0], each[2])), None)
        if not account and not user.isdigit():
            raise Refusal(500, f"unable to find user {user}: no matching entries in passwd file")
        uid, gid = account[2:4] if account else (user, "0")
        return int(uid), int(group if group.isdigit() else gid)

    def _mounts(self) -> dict[str, Mount]:
        mounts = {target: Mount(source) for target, source in self.volumes.items()}
        mounts |= {path: Mount(Path(path), is_writable=False) for path in self._image.host_paths()}
        for source, target, _ in (bind.split(":") for bind in self.host_config.get("Binds", [])):
            mounts[target] = Mount(Path(source))
        for each in self.host_config.get("Mounts", []):
            mounts[each["Target"]] = Mount(Path(each["Source"]), is_writable=not each.get("ReadOnly"))
        return mounts

    def _mount_options(self) -> list[str]:
        self.files.mount()
        options = []
        for target, mount in sorted(self._mounts().items()):
            options += ["--bind" if mount.is_writable else "--ro-bind", str(mount.source), target]
        cwd = self.config.get("WorkingDir", "/")
        return [*options, "--dir", cwd, "--chdir", cwd]

    def _argv(self) -> list[str]:
        argv = [*(self.config.get("Entrypoint") or []), *(self.config.get("Cmd") or [])]
        # Bubblewrap would exit with 1. Mounts cannot be searched from here, so they get the benefit of doubt.
        places = (
            [argv[0]] if "/" in argv[0] else [f"{each}/{argv[0]}" for each in self.env["PATH"].split(":")]
        )
        if self.host_config.get("Binds") or any(os.path.lexists(f"{self.root}/{each}") for each in places):
            return argv
        complaint = f"[FATAL tini (7)] exec {argv[0]} failed: No such file or directory"
        return ["/bin/ash", "-c", 'echo "$0"; exit 127', complaint]

    def _run(self, options: list[str], started: threading.Event) -> None:
        if cpus := self.host_config.get("CpusetCpus"):
            os.sched_setaffinity(0, map(int, cpus.split(",")))  # Of this thread, and so of its children.
        self._terminal, job_fd = os.openpty()
        copier = in_background(self._copy_output)
        sandbox = self.sandbox = Sandbox(self.root, options, self._argv(), self.env, job_fd)
        os.close(job_fd)
        self.state |= {"Status": "running", "Running": True, "Pid": sandbox.pid}
        started.set()
        for key, listener in self._listeners.items():
            in_background(self._publish, sandbox, listener, key.partition("/")[0])
        if limit := self.host_config.get("Memory"):
            in_background(self._limit_memory, sandbox, limit)
        status = sandbox.process.wait()
        copier.join(SLOW_READER_SECONDS)
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener.shutdown(socket.SHUT_RDWR)
        self.state |= {"Status": "exited", "Running": False, "Pid": 0, "ExitCode": status}
        self.exited.set()

    def _copy_output(self) -> None:
        with suppress(OSError):  # A terminal's end of file.
            while piece := os.read(self._terminal, 4096):
                self._broadcast(piece)
        terminal, self._terminal = self._terminal, -1
        os.close(terminal)
        self._broadcast(b"")

    def _broadcast(self, piece: bytes) -> None:
        for reader in list(self._readers):
            while reader in self._readers:
                with suppress(queue.Full):
                    reader.put(piece, timeout=0.1)
                    break

    def _limit_memory(self, sandbox: Sandbox, limit: int) -> None:
        while not self.exited.wait(0.2):
            if sum(process.memory_bytes for process in sandbox.processes()) > limit:
                self.state["OOMKilled"] = True
                sandbox.signal_init(signal.SIGKILL)

    def _publish(self, sandbox: Sandbox, listener: socket.socket, port: str) -> None:
        def forward(client: socket.socket) -> None:
            with client, suppress(ProcessLookupError):
                command = ["/bin/busybox", "nc", "127.0.0.1", port]
                sandbox.enter(command, stdin=client, stdout=client)

        with listener, suppress(OSError):
            while True:
                in_background(forward, listener.accept()[0])
