"""The hosts that a fleet's `ssh_config` lists, each with the fleet's defaults applied."""

import re
from collections import Counter
from dataclasses import dataclass
from ipaddress import ip_network

from dstackd.core.errors import Refused
from dstackd.core.specs.base import Spec
from fleets.specs.fleet import FleetConfiguration
from fleets.specs.ssh import SshConfig, SshHost, SshKey
from fleets.ssh.keys import PrivateKey, read_private_key

MAX_BLOCKS = 256

_HOSTNAME = re.compile(r"[A-Za-z0-9_.:%-]{1,253}")


class Login(Spec):
    hostname: str
    port: int
    user: str
    key: PrivateKey

    def __str__(self) -> str:
        return _endpoint(self.hostname, self.port)


class Route(Spec):
    """How to reach a host."""

    host: Login
    jump: Login | None = None


@dataclass(frozen=True)
class ListedHost:
    address: str
    route: Route
    blocks: int | None  # None: auto.
    network: str  # Where its address for the other nodes must be. Empty: anywhere.


def listed_hosts(configuration: FleetConfiguration, ssh: SshConfig) -> list[ListedHost]:
    """In the order of the file. Raises `Refused`."""
    hosts = [_resolve(configuration, ssh, _long_form(host)) for host in ssh.hosts]
    for address, count in Counter(host.address for host in hosts).items():
        if count > 1:
            raise Refused(f"`hosts` lists {address} {count} times. List each host once.")
    return hosts


def address_of(ssh: SshConfig, entry: SshHost | str) -> str:
    """What tells hosts apart. Behind two jump hosts, one private address can be two machines."""
    host = _long_form(entry)
    jump = host.proxy_jump or ssh.proxy_jump
    address = _endpoint(host.hostname, host.port or ssh.port)
    return f"{address} via {_endpoint(jump.hostname, jump.port)}" if jump else address


def _endpoint(hostname: str, port: int | None) -> str:
    return f"[{hostname}]:{port or 22}".lower() if ":" in hostname else f"{hostname}:{port or 22}".lower()


def _long_form(host: SshHost | str) -> SshHost:
    return SshHost(hostname=host) if isinstance(host, str) else host


def _resolve(configuration: FleetConfiguration, ssh: SshConfig, host: SshHost) -> ListedHost:
    login = _login(host.hostname, host.port or ssh.port, host.user or ssh.user, host.ssh_key or ssh.ssh_key)
    proxy = host.proxy_jump or ssh.proxy_jump
    jump = _login(proxy.hostname, proxy.port, proxy.user, proxy.ssh_key) if proxy else None
    blocks = host.blocks or configuration.blocks
    if isinstance(blocks, int) and blocks > MAX_BLOCKS:
        raise Refused(f"Host {host.hostname} cannot have {blocks} `blocks`. The limit is {MAX_BLOCKS}.")
    network = host.internal_ip or ssh.network
    if network and "%" in network:
        raise Refused(
            f"`network` and `internal_ip` cannot name a zone with '%', as for host {host.hostname}."
        )
    return ListedHost(
        address_of(ssh, host),
        Route(host=login, jump=jump),
        blocks if isinstance(blocks, int) else None,
        str(ip_network(network, strict=False)) if network else "",
    )


def _login(hostname: str, port: int | None, user: str | None, key: SshKey | None) -> Login:
    if not _HOSTNAME.fullmatch(hostname) or hostname.count(":") == 1:
        raise Refused(
            f"'{hostname[:300]}' is not a host's name or address. `user` and `port` are fields of their own."
        )
    if not user:
        raise Refused(f"Host {hostname} has no `user`. Set it for the host, or in `ssh_config`.")
    if key is None or key.private is None:
        raise Refused(f"Host {hostname} has no private key. Set `identity_file` for it, or in `ssh_config`.")
    try:
        return Login(hostname=hostname, port=port or 22, user=user, key=read_private_key(key.private))
    except ValueError as error:
        raise Refused(f"The key for host {hostname} {error}.") from None
