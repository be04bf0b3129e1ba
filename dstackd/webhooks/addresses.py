"""Which addresses a webhook may reach. Any user can own a project, so the server's own networks are shut."""

from collections.abc import Collection, Sequence
from ipaddress import IPv4Network, IPv6Network, ip_network

from dstackd.core.outbound import Address, NoAnswer

Networks = Collection[IPv4Network | IPv6Network]

# Outside it are the mapped, translated, local and multicast addresses.
_IPV6_UNICAST = ip_network("2000::/3")
# What some versions of Python take for global.
_SPECIAL = [
    ip_network(network)
    for network in (
        "168.63.129.16/32",  # Azure's platform services.
        "192.0.0.0/24",
        "192.88.99.0/24",
        "224.0.0.0/4",
        "2001::/23",  # With Teredo, which wraps any IPv4 address, as 6to4 does.
        "2002::/16",
        "3fff::/20",
    )
]


def is_permitted(address: Address, allowed: Networks) -> bool:
    if any(address in network for network in allowed):
        return True
    if address.version == 6 and address not in _IPV6_UNICAST:
        return False
    return address.is_global and not any(address in network for network in _SPECIAL)


def permitted_among(addresses: Sequence[Address], allowed: Networks) -> list[Address]:
    """The refusal names no address, or it would tell users what the server's own names resolve to."""
    if permitted := [address for address in addresses if is_permitted(address, allowed)]:
        return permitted
    raise NoAnswer("its address is not public, and the operator has not put it in DSTACKD_WEBHOOK_NETWORKS")
