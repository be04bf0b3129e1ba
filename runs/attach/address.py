"""Where clients find the SSH endpoint."""

from dataclasses import dataclass

from django.conf import settings
from django.http.request import split_domain_port
from rest_framework.request import Request

PORT_ABOVE_WEB = 22

_listening_port: int | None = None


@dataclass(frozen=True)
class EndpointAddress:
    hostname: str
    port: int


def port_to_listen_on(web_port: int) -> int:
    """0 is any free one."""
    return int(web_port and web_port + PORT_ABOVE_WEB) if settings.SSH_PORT is None else settings.SSH_PORT


def note_listening_port(port: int) -> None:
    global _listening_port
    _listening_port = port


def endpoint_address(request: Request) -> EndpointAddress:
    """Unless it is set, the name by which the caller reached this process, and this process's own port."""
    hostname, port = settings.SSH_ADDRESS or (split_domain_port(request.get_host())[0].strip("[]"), None)
    return EndpointAddress(hostname, port or _listening_port or port_to_listen_on(int(request.get_port())))
