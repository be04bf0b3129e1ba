"""An OpenSSH connection to each replica's host.

Connections to the replica are asked for at ssh's control socket (OpenSSH's PROTOCOL.mux). A forwarded socket
would accept first and hang up later, so that a refusal could not be told from a request that was cut off.
"""

import asyncio
import errno
import os
import re
import shutil
import socket
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from .folder import Folder, write_whole
from .programs import MAX_CAUSE_LENGTH, find
from .protocol import Replica

OPEN_SECONDS = 10
PROMPT_SECONDS = 1
_HELLO, _VERSION, _FORWARD, _OPENED = 0x00000001, 4, 0x10000008, 0x80000006
_SETTINGS = """\
Host *
  IdentityFile {folder}/key
  IdentitiesOnly yes
  IdentityAgent none
  BatchMode yes
  UserKnownHostsFile {folder}/known_hosts
  GlobalKnownHostsFile none
  StrictHostKeyChecking yes
  UpdateHostKeys no
  ConnectTimeout 10
  ServerAliveInterval 5
  ServerAliveCountMax 6
"""
_FORBIDDEN = "The host's sshd forbids forwarding. It needs `AllowTcpForwarding`, and no `PermitOpen`."


@dataclass
class Line:
    """A connection. ssh passes on the end of one direction only if each has a socket of its own."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    close: Callable[[], None]


class Tunnel:
    def __init__(self, folder: Folder, replica: Replica) -> None:
        self.replica = replica  # A new way to it counts from the next connection.
        self.is_serving = False
        self.is_new = True  # Its first try is not over.
        self.problem = ""
        self.in_flight = 0
        self._silence = asyncio.Event()
        # From the keeper's working folder, as a socket's whole path would be too long.
        self._folder = folder.tunnels.relative_to(folder.path) / f"{os.getpid()}-{replica['id']}"
        self._control = self._folder / "mux"
        # Only for a session with a terminal does sshd send small packets at once, and not up to 40 ms later.
        self._terminal = "-tt"
        self._holder = asyncio.create_task(self._hold())

    @property
    def is_silent(self) -> bool:
        """Opening has timed out, and no knock has been answered since."""
        return self._silence.is_set()

    def close(self) -> None:
        self._holder.cancel()

    async def open(self, seconds: float = OPEN_SECONDS) -> Line | None:
        """None: the replica has got nothing."""
        with ExitStack() as stack, suppress(OSError, EOFError):
            try:
                async with asyncio.timeout(seconds):
                    inward, outward = await self._forward(stack)
            except TimeoutError:
                self._silence.set()
                return None
            reader, unused = await asyncio.open_unix_connection(sock=outward)
            stack.callback(unused.close)  # It is kept until then, as dropping it would close the reader.
            _, writer = await asyncio.open_unix_connection(sock=inward)
            stack.callback(writer.transport.abort)
            return Line(reader, writer, stack.pop_all().close)
        return None

    async def _forward(self, stack: ExitStack) -> tuple[socket.socket, socket.socket]:
        loop = asyncio.get_running_loop()
        control = stack.enter_context(socket.socket(socket.AF_UNIX))
        control.setblocking(False)
        while control.connect_ex(str(self._control)) == errno.EAGAIN:  # Its backlog is short.
            await asyncio.sleep(0.01)
        request = struct.pack("!IIII9sI", _FORWARD, 0, 0, 9, b"localhost", self.replica["port"])
        control.send(struct.pack("!IIII", 8, _HELLO, _VERSION, len(request)) + request)
        ours = []
        for _ in ("its input", "its output"):
            near, far = socket.socketpair()
            ours.append(stack.enter_context(near))
            with far:
                socket.send_fds(control, [b"\0"], [far.fileno()])
        said = b""
        # Its own hello, then the length and the type of its answer.
        while len(said) < 4 or len(said) < (answer_at := 8 + int.from_bytes(said[:4])) + 4:
            if not (more := await loop.sock_recv(control, 4096)):
                raise EOFError
            said += more
        if int.from_bytes(said[answer_at : answer_at + 4]) != _OPENED:
            raise ConnectionRefusedError
        return ours[0], ours[1]

    async def _hold(self) -> None:
        pause = 0.25
        try:
            while True:
                try:
                    why = await self._connect()
                except (OSError, ValueError) as error:
                    why = str(error)
                if "PTY allocation request failed" in why and self._terminal != "-T":
                    self._terminal = "-T"
                    continue
                pause = 0.25 if self.is_serving else min(pause * 2, 5)
                self.is_serving = self.is_new = False
                where = " through ".join(
                    f"{it['hostname']}:{it['port']}" for it in self.replica["hops"][::-1]
                )
                self.problem = f"The gateway cannot connect to {where}. {why[-MAX_CAUSE_LENGTH:]}".strip()
                await asyncio.sleep(pause)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    async def _connect(self) -> str:
        """Return why the connection has ended."""
        self._write_files()
        options = ("-F", f"{self._folder}/config", self._terminal, "-M", "-S", str(self._control), "host")
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            find("ssh") or "ssh", *options, stdin=pipe, stdout=pipe, stderr=pipe
        )
        assert process.stdout is not None
        assert process.stderr is not None
        knocking = asyncio.create_task(self._knock(process.stdout))
        last: list[str] = []
        try:
            async for data in process.stderr:
                line = data.decode(errors="replace").strip()
                if "administratively prohibited" in line:
                    self.problem = _FORBIDDEN
                last = [*last[-2:], line]
            await process.wait()
        finally:
            knocking.cancel()
            with suppress(OSError):
                process.terminate()
        return " ".join(last)

    async def _knock(self, session: asyncio.StreamReader) -> None:
        if not await session.read(1):  # The key's fixed command prints once it has begun.
            return
        self.problem = ""
        while True:
            while (line := await self.open(PROMPT_SECONDS if self.is_serving else OPEN_SECONDS)) is None:
                self.is_new = False
                await asyncio.sleep(0.5)
            line.close()
            self.is_serving, self.is_new, self.problem = True, False, ""
            self._silence.clear()
            await self._silence.wait()

    def _write_files(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._control.unlink(missing_ok=True)
        hops = dict(zip(("host", "jump"), self.replica["hops"][::-1], strict=False))
        lines = []
        for role, hop in hops.items():
            if not re.fullmatch(r"[\w.:%-]+ [\w.@$+-]+", f"{hop['hostname']} {hop['user']}", re.ASCII):
                raise ValueError("OpenSSH cannot take the name of the host or of its user.")
            lines += [f"Host {role}", f"  HostName {hop['hostname'].replace('%', '%%')}"]
            lines += [f"  Port {hop['port']:d}", f"  User {hop['user']}", f"  HostKeyAlias {role}"]
            lines += ["  ProxyJump jump"] if role == "host" and "jump" in hops else []
        write_whole(self._folder / "config", "\n".join([*lines, _SETTINGS.format(folder=self._folder)]))
        known = "".join(f"{role} {hop['host_key']}\n" for role, hop in hops.items())
        write_whole(self._folder / "known_hosts", known)
        write_whole(self._folder / "key", self.replica["key"])
