"""Where a request comes from."""

from ipaddress import IPv6Address, ip_address, ip_network

from django.http import HttpRequest


def client_address(request: HttpRequest) -> str:
    """The HTTP server has read `X-Forwarded-For` already, if a trusted proxy sent it."""
    try:
        address = ip_address(request.META.get("REMOTE_ADDR", "").partition("%")[0])
    except ValueError:
        return "an unknown address"
    return str(address.ipv4_mapped or address if isinstance(address, IPv6Address) else address)


def network_of(address: str) -> str:
    """One IPv6 client has a whole /64 to choose from."""
    return str(ip_network((address, 64), strict=False)) if ":" in address else address
