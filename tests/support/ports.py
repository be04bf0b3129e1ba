"""Ports that stay free between being picked and being used, and while their server restarts.

The kernel gives its own range to any outgoing connection, so these lie below it. Each process has a block.
"""

import socket
import threading
from contextlib import suppress
from functools import cache
from itertools import cycle

_BLOCK = 500
_FIRST_PORTS = range(12_000, 30_000, _BLOCK)
_picking = threading.Lock()


def claim(name):
    """Return a socket that holds the name against all on this network until it is closed, or None."""
    holder = socket.socket(socket.AF_UNIX)
    with suppress(OSError):
        holder.bind(f"\0dstackd-test-{name}")
        return holder
    holder.close()
    return None


def free_port():
    return free_ports(1)


def free_ports(count=4):
    """The first of several, as replicas take the next ones."""
    with _picking:
        _, candidates = _own_block()
        for _ in range(_BLOCK):
            ports = [next(candidates) for _ in range(count)]
            if ports == sorted(ports) and all(map(_is_free, ports)):
                return ports[0]
    raise RuntimeError("This process has no free port left in its block.")


@cache
def _own_block():
    for first in _FIRST_PORTS:
        if holder := claim(f"ports-{first}"):
            return holder, cycle(range(first, first + _BLOCK))
    raise RuntimeError("Other test processes hold every block of ports.")


def _is_free(port):
    """Also of closed connections, which are in the way of a server that does not ask to reuse the address."""
    with socket.socket() as trial, suppress(OSError):
        trial.bind(("", port))
        return True
    return False
