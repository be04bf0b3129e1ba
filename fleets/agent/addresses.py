"""The host's IP addresses, asked of the kernel: `ip` may be missing, and nothing is sent on the network."""

from __future__ import annotations

import socket
import struct
from contextlib import suppress
from pathlib import Path
from typing import Iterator, NamedTuple

# From linux/netlink.h, linux/rtnetlink.h and linux/if_addr.h.
_MESSAGE = struct.Struct("=IHHII")
_ADDRESS = struct.Struct("=BBBBI")
_ATTRIBUTE = struct.Struct("=HH")
_RTM_NEWADDR, _RTM_GETADDR = 20, 22
_NLM_F_DUMP_REQUEST = 0x301
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_IFA_F_DADFAILED = 0x08
_RT_SCOPE_UNIVERSE = 0


class _Address(NamedTuple):
    text: str
    family: int
    interface: str


def host_addresses() -> list[str]:
    """Those of the default route's interface first, and IPv4 before IPv6."""
    try:
        addresses = [address for body in _dump_addresses() if (address := _parse_address(body))]
    except OSError:  # A sandbox may forbid netlink.
        return []
    default = _default_interface()
    addresses.sort(key=lambda address: (address.interface != default, address.family != socket.AF_INET))
    return list(dict.fromkeys(address.text for address in addresses))


def _dump_addresses() -> Iterator[bytes]:
    header = _MESSAGE.pack(_MESSAGE.size + _ADDRESS.size, _RTM_GETADDR, _NLM_F_DUMP_REQUEST, 1, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.sendto(header + bytes(_ADDRESS.size), (0, 0))
        while True:
            for kind, body in _records(kernel.recv(64 * 1024), _MESSAGE):
                if kind != _RTM_NEWADDR:
                    return
                yield body


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Split messages or attributes. Both begin with their size and kind, and are padded to four bytes."""
    offset = 0
    while offset < len(data):
        size, kind = header.unpack_from(data, offset)[:2]
        yield kind, data[offset + header.size : offset + size]
        offset += (size + 3) & ~3


def _parse_address(body: bytes) -> _Address | None:
    family, _, flags, scope, index = _ADDRESS.unpack_from(body)
    if family not in (socket.AF_INET, socket.AF_INET6):
        return None
    attributes = dict(_records(body[_ADDRESS.size :], _ATTRIBUTE))
    # On a point-to-point link, the plain address is the peer's.
    text = socket.inet_ntop(family, attributes.get(_IFA_LOCAL) or attributes[_IFA_ADDRESS])
    if text.startswith("127.") or text == "::1":
        return None
    if family == socket.AF_INET6 and (scope != _RT_SCOPE_UNIVERSE or flags & _IFA_F_DADFAILED):
        return None
    try:
        return _Address(text, family, socket.if_indextoname(index))
    except OSError:  # A container's interface, gone since the listing.
        return None


def _default_interface() -> str | None:
    ipv4 = [(int(row[6]), row[0]) for row in _routes("route") if row[1] == row[7] == "00000000"]
    # The kernel's own "unreachable" default is on the loopback interface.
    ipv6 = [(int(row[5], 16), row[9]) for row in _routes("ipv6_route") if row[1] == "00" and row[-1] != "lo"]
    return min(ipv4 or ipv6)[1] if ipv4 or ipv6 else None


def _routes(table: str) -> list[list[str]]:
    with suppress(OSError):
        rows = map(str.split, Path("/proc/net", table).read_text(errors="replace").splitlines())
        return [row for row in rows if len(row) >= 10]
    return []
