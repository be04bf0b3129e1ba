"""`PROGRAM FOLDER` joins the server to the keeper, started if need be. With `boot`, it is the keeper."""

import asyncio
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from .daemon import serve
from .folder import Folder
from .nginx_config import Ports

START_SECONDS = 20


def main() -> None:
    program, folder = Path(sys.argv[0]).resolve(), Folder(Path(sys.argv[1]))
    if sys.argv[2:] == ["boot"]:
        _keep_alive(folder, program.name)
    else:
        _relay(_connect(folder, program.name) or _start(folder, program))


def _keep_alive(folder: Folder, version: str) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    while True:
        if (pid := os.fork()) == 0:
            try:
                os.setpgid(0, 0)
                asyncio.run(serve(folder, Ports(), version))
            except BaseException:  # noqa: BLE001  # This copy must not go on as a second parent.
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        _, status = os.waitpid(pid, 0)
        with suppress(OSError):
            os.killpg(pid, signal.SIGTERM)  # Its tunnels.
        if status == 0 or _connect(folder, None):
            return
        time.sleep(0.2)


def _connect(folder: Folder, version: str | None) -> socket.socket | None:
    """To a keeper that answers, and is of that version if one is given."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(START_SECONDS / 2)
    with suppress(OSError):
        connection.connect(str(folder.control))
        if (said := connection.recv(1024).decode().strip()) and version in (None, said):
            return connection
    connection.close()
    return None


def _start(folder: Folder, program: Path) -> socket.socket:
    folder.program.unlink(missing_ok=True)
    folder.program.symlink_to(program.name)
    with folder.log.open("ab") as log:
        command = [sys.executable, "-I", "-S", str(program), str(folder.path), "boot"]
        subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
    deadline = time.monotonic() + START_SECONDS
    while (connection := _connect(folder, program.name)) is None:
        if time.monotonic() > deadline:
            sys.exit(f"The keeper did not start. See {folder.log}.")
        time.sleep(0.05)
    return connection


def _relay(connection: socket.socket) -> None:
    while True:
        from_server = 0 in select.select([0, connection.fileno()], [], [])[0]
        if not (data := os.read(0, 65536) if from_server else connection.recv(65536)):
            return
        if from_server:
            connection.sendall(data)
        else:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
