"""A job's door: the socket at which visitors ask for a program inside it, or for one of its ports."""

from __future__ import annotations

import os
import socket
from contextlib import suppress
from pathlib import Path
from typing import Container

from ..detach import run_detached
from ..folder import WorkloadFolder
from ..protocol import Peers
from .guests import Venue
from .peers import PeerPort
from .visit import serve_visit


class Door:
    """Only the host's user can reach it, as from an SSH connection of the server."""

    def __init__(self, folder: WorkloadFolder, peers: Peers | None) -> None:
        # A socket's name has 108 bytes, however long the folder's path is. With the allocation's id in it,
        # it leads to no other job when the pid is reused.
        parent_fd = os.open(folder.path.parent, os.O_RDONLY | os.O_DIRECTORY)
        self.address = f"/proc/{os.getpid()}/fd/{parent_fd}/{folder.allocation_id}/door"
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.setblocking(False)
        Path(self.address).unlink(missing_ok=True)  # Of a supervisor that died before its claim.
        self._listener.bind(self.address)
        self._listener.listen(socket.SOMAXCONN)
        self._closing_fd, self._open_fd = os.pipe()  # Visits see it close, also if this process is killed.
        self._peer_port = PeerPort(peers, folder, self.address) if peers else None

    def fds(self) -> list[int]:
        listeners = [self._listener, *([self._peer_port.listener] if self._peer_port else [])]
        return [listener.fileno() for listener in listeners if listener.fileno() >= 0]

    def admit(self, ready: Container[int], venue: Venue) -> None:
        if self._peer_port:
            self._peer_port.admit(ready)
        if self._listener.fileno() in ready:
            with suppress(OSError), self._listener.accept()[0] as connection:
                run_detached(
                    lambda: serve_visit(connection, venue, self._closing_fd),
                    keep_fds=[connection.fileno(), self._closing_fd],
                )

    def close(self) -> None:
        """Hang up on every visitor. A shell would otherwise sit out the whole `stop_duration`."""
        if self.fds():
            self._listener.close()
            os.close(self._open_fd)
            if self._peer_port:
                self._peer_port.listener.close()
