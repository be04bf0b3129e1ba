"""A command in namespaces of its own, on a terminal. Bubblewrap's first process stands for Docker's init."""

import fcntl
import json
import marshal
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from .registry import BUSYBOX

_NS_GET_USERNS = 0xB701
_JOINER = Path(__file__).with_name("joiner.py")


class Process(NamedTuple):
    pid: int  # Inside.
    state: str
    cpu_seconds: float
    memory_bytes: int


class Sandbox:
    """Dies with the thread that made it."""

    def __init__(
        self, root: Path, options: list[str], argv: list[str], env: dict[str, str], terminal_fd: int
    ) -> None:
        self._root = root
        info, info_fd = os.pipe()
        command = ["/usr/bin/bwrap", "--unshare-user", "--unshare-pid", "--new-session", "--die-with-parent"]
        command += ["--bind", str(root), "/", "--ro-bind", BUSYBOX, "/bin/busybox"]
        command += ["--proc", "/proc", "--dev", "/dev", "--info-fd", str(info_fd), *options, "--", *argv]
        streams: Any = dict.fromkeys(("stdin", "stdout", "stderr"), terminal_fd)
        self.process = subprocess.Popen(command, env=env, pass_fds=[info_fd], **streams)
        os.close(info_fd)
        with os.fdopen(info) as file:
            self._info = json.loads(file.read() or "{}")
        self.pid: int = self._info.get("child-pid", 0)
        while self.process.poll() is None and not any(each.pid == 2 for each in self.processes()):
            time.sleep(0.001)

    def processes(self) -> list[Process]:
        found = []
        with suppress(OSError):
            inside = Path(f"/proc/{self.pid}/root")
            if inside.samefile(self._root):  # Until it is set up, it still sees this machine's.
                for path in inside.glob("proc/[0-9]*"):
                    with suppress(OSError):
                        fields = (path / "stat").read_text().rpartition(")")[2].split()
                        seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
                        size = int(fields[21]) * os.sysconf("SC_PAGE_SIZE")
                        found.append(Process(int(path.name), fields[0], seconds, size))
        return found

    def signal_init(self, number: int) -> None:
        """With TINI_KILL_PROCESS_GROUP, Docker's init passes what it can catch on to its child's group."""
        if self.process.poll() is not None:
            return
        with suppress(ProcessLookupError):
            if number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGCONT):
                os.kill(self.pid, number)
            else:
                os.killpg(self.pid, number)

    def enter(self, argv: list[str], **streams: Any) -> None:
        """Run a command inside, to its end. Raises `ProcessLookupError` if the sandbox is gone."""
        with self._namespaces() as fds:
            options = [f"--{option}=/proc/self/fd/{fd}" for option, fd in fds.items()]
            command = ["nsenter", "--preserve-credentials", *options, *argv]
            subprocess.run(command, pass_fds=list(fds.values()), start_new_session=True, **streams)

    def join(self, order: dict[str, Any], streams: list[int]) -> tuple[subprocess.Popen[bytes], int]:
        """Start a command inside. Return its joiner and its pid, or raise `OSError`."""
        with self._namespaces() as fds, os.fdopen(os.memfd_create("order"), "w+b") as file:
            marshal.dump(order | {"namespaces": list(fds.values())}, file)
            file.seek(0)
            report, report_fd = os.pipe()
            process = subprocess.Popen(
                [sys.executable, "-IS", _JOINER, str(file.fileno()), str(report_fd)],
                pass_fds=[file.fileno(), report_fd, *fds.values()],
                start_new_session=True,
                **dict(zip(("stdin", "stdout", "stderr"), streams, strict=True)),
            )
        os.close(report_fd)
        with os.fdopen(report) as file:
            lines = file.read().splitlines() or ["the joiner died"]
        if complaints := [line for line in lines if not line.isdigit()]:
            process.wait()
            raise OSError(complaints[0])
        return process, int(lines[0])

    @contextmanager
    def _namespaces(self) -> Iterator[dict[str, int]]:
        """By nsenter's names, in the order in which they can be entered."""
        fds = {}
        try:
            for option, name in [("pid", "pid"), ("mount", "mnt"), ("net", "net")]:
                fds[option] = os.open(f"/proc/{self.pid}/ns/{name}", os.O_RDONLY)
            # The pid may have changed hands, and `kill -1` must never run anywhere else.
            if os.fstat(fds["pid"]).st_ino != self._info["pid-namespace"]:
                raise ProcessLookupError("the container has stopped")
            if "net-namespace" not in self._info:
                os.close(fds.pop("net"))
            fds = {"user": fcntl.ioctl(fds["pid"], _NS_GET_USERNS), **fds}
            yield fds
        except FileNotFoundError:
            raise ProcessLookupError("the container has stopped") from None
        finally:
            for fd in fds.values():
                os.close(fd)
