"""One exec, with the habits of Docker 20.10 that a client has to live with.

It runs on when its client goes. Its terminal starts with no size, watches for the detach keys, and takes
the end of the input as the end of the output. What is not read two seconds after its exit is lost.
"""

import fcntl
import os
import select
import socket
import struct
import termios
import threading
from contextlib import suppress
from typing import Any

from .container import SLOW_READER_SECONDS, Container, in_background
from .messages import Refusal

_COPY_BYTES = 32 * 1024
_CONTROL_KEYS = [f"ctrl-{key}" for key in "@abcdefghijklmnopqrstuvwxyz[\\]^_"]
_STDOUT, _STDERR = 1, 2


class Execution:
    def __init__(self, container: Container, config: dict[str, Any]) -> None:
        if not config.get("Cmd"):
            raise Refusal(400, "No exec command specified")
        container.running()
        self.id = os.urandom(32).hex()
        self.container = container
        self.state = {"ID": self.id, "Running": False, "ExitCode": None, "Pid": 0}
        self.is_over = False  # With its streams.
        self._config = config
        self._detach_keys = _parse_keys(config.get("DetachKeys") or "ctrl-p,ctrl-q")
        self._terminal = -1
        self._started = threading.Event()

    def resize(self, rows: int, columns: int) -> None:
        self.container.running()
        if not self._started.wait(10):
            raise Refusal(500, "timeout waiting for exec session ready")
        if not self.state["Running"]:
            raise Refusal(500, "cannot resize a stopped container: unknown")
        with suppress(OSError, ValueError):
            size = struct.pack("4H", rows & 0xFFFF, columns & 0xFFFF, 0, 0)
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, size)

    def serve(self, client: socket.socket, *, is_framed: bool) -> None:
        """`is_framed` follows the request to start, and not whether there is a terminal."""
        self._client, self._is_framed = client, is_framed
        try:
            if self.state["Running"] or self.state["ExitCode"] is not None:
                raise Refusal(409, f"Error: Exec command {self.id} has already run")
            self._run()
        except Refusal as refusal:
            self._send(_STDOUT, f"{refusal}\r\n".encode())
        finally:
            self.is_over = True
            self._hang_up()

    def _run(self) -> None:
        self.state["Running"] = True
        if self._config.get("Tty"):
            self._terminal, inner = os.openpty()
            feed, outputs, theirs = os.dup(self._terminal), {self._terminal: _STDOUT}, [inner] * 3
        else:
            (stdin, feed), (output, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
            outputs, theirs = {output: _STDOUT, errors: _STDERR}, [stdin, stdout, stderr]
        try:
            process, self.state["Pid"] = self.container.join(self._config, theirs)
        except Refusal:
            self.state |= {"Running": False, "ExitCode": 126}
            _close(feed, *outputs)
            raise
        finally:
            _close(*set(theirs))
            self._started.set()
        cut, cutter = os.pipe()
        in_background(self._copy_input, feed)
        copier = in_background(self._copy_output, outputs, cut)
        self.state |= {"ExitCode": process.wait(), "Running": False}
        copier.join(SLOW_READER_SECONDS)
        os.close(cutter)
        self.is_over = True
        copier.join()
        self._terminal = -1
        _close(cut, *outputs)

    def _copy_input(self, feed: int) -> None:
        has_terminal, held = self._config.get("Tty"), b""
        with suppress(OSError), open(feed, "wb") as file:
            if not self._config.get("AttachStdin"):
                return
            while data := self._client.recv(_COPY_BYTES):
                if has_terminal:
                    data, found, _ = (held + data).partition(self._detach_keys)
                    if found:
                        break
                    sizes = range(len(self._detach_keys))
                    held = self._detach_keys[: max(n for n in sizes if data.endswith(self._detach_keys[:n]))]
                file.write(data.removesuffix(held))
                file.flush()
        if has_terminal:
            self._hang_up()

    def _copy_output(self, outputs: dict[int, int], cut: int) -> None:
        poller, left = select.poll(), set(outputs)
        for fd in (*outputs, cut):
            poller.register(fd, select.POLLIN)
        while left and cut not in (ready := dict(poller.poll())):
            for fd in ready:
                data = b""
                with suppress(OSError):  # A terminal's end of file.
                    data = os.read(fd, _COPY_BYTES)
                if data:
                    self._send(outputs[fd], data)
                else:
                    poller.unregister(fd)
                    left.remove(fd)

    def _send(self, stream: int, data: bytes) -> None:
        if self._config.get("AttachStdout" if stream == _STDOUT else "AttachStderr"):
            with suppress(OSError):
                self._client.sendall(
                    struct.pack(">BxxxI", stream, len(data)) + data if self._is_framed else data
                )

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._client.shutdown(socket.SHUT_RDWR)


def _parse_keys(text: str) -> bytes:
    try:
        return bytes(
            ord(key) if len(key.encode()) == 1 else _CONTROL_KEYS.index(key) for key in text.split(",")
        )
    except ValueError:
        raise Refusal(500, f"Invalid escape keys ({text}) provided") from None


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)
