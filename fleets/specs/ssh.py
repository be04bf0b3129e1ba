"""The `ssh_config` of a fleet of existing hosts. The client reads each `identity_file` into an `ssh_key`."""

from contextlib import suppress
from ipaddress import ip_address, ip_network
from typing import Annotated

from pydantic import AfterValidator, Field

from dstackd.core.specs.base import Spec
from dstackd.core.specs.scalars import Port
from dstackd.core.specs.unions import one_of
from fleets.specs.sizes import MAX_NODES, Blocks


def _check_private_address(text: str) -> str:
    with suppress(ValueError):
        if ip_address(text).is_private:
            return text
    raise ValueError("Expected a private IP address, such as `10.0.0.5`")


def _check_private_network(text: str) -> str:
    with suppress(ValueError):
        if ip_network(text, strict=False).is_private:
            return text
    raise ValueError("Expected a private network, such as `10.0.0.0/24`")


class SshKey(Spec):
    public: str
    private: str | None = Field(default=None, repr=False)


class SshProxy(Spec):
    hostname: str
    port: Port | None = None
    user: str
    identity_file: str
    ssh_key: SshKey | None = None


class SshHost(Spec):
    """A field that is None takes the value of the `ssh_config`, or for `blocks`, of the fleet."""

    hostname: str
    port: Port | None = None
    user: str | None = None
    identity_file: str | None = None
    ssh_key: SshKey | None = None
    proxy_jump: SshProxy | None = None
    internal_ip: Annotated[str, AfterValidator(_check_private_address)] | None = None
    blocks: Blocks | None = None


# A bare hostname stays text, as the client compares what it sent with what comes back.
HostOrHostname = Annotated[SshHost | str, one_of(lambda value: SshHost if isinstance(value, dict) else str)]


class SshConfig(Spec):
    user: str | None = None
    port: Port | None = None
    identity_file: str | None = None
    ssh_key: SshKey | None = None
    proxy_jump: SshProxy | None = None
    hosts: Annotated[list[HostOrHostname], Field(max_length=MAX_NODES)]
    network: Annotated[str, AfterValidator(_check_private_network)] | None = None
