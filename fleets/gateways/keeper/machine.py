"""All that is done as root. The keeper and nginx run as the machine's user."""

import getpass
import os
import sys
from pathlib import Path

from .folder import Folder
from .programs import find, run

_PACKAGES = {"nginx": "nginx", "ssh": "openssh-client"}
_APT = ("apt-get", "-qy", "-o", "DPkg::Lock::Timeout=120")
_LOWEST_PORT = Path("/proc/sys/net/ipv4/ip_unprivileged_port_start")
_SERVICE = "dstackd-gateway.service"
# `KillMode`: nginx outlives a keeper that hands over to its successor.
_UNIT = """\
[Unit]
Description=dstackd gateway
After=network.target

[Service]
User={user}
ExecStart={python} -I -S {folder.program} {folder.path} boot
KillMode=process

[Install]
WantedBy=multi-user.target
"""


async def set_up(folder: Folder, *, needs_acme: bool, lowest_port: int) -> None:
    """Safe to repeat. Raises `Failure`."""
    wanted = _PACKAGES | ({"certbot": "certbot"} if needs_acme else {})
    if missing := [package for program, package in wanted.items() if not find(program)]:
        await _as_root(*_APT, "update")
        await _as_root("env", "DEBIAN_FRONTEND=noninteractive", *_APT, "install", *missing)
    if os.geteuid() and int(_LOWEST_PORT.read_text()) > lowest_port:
        await _as_root("sysctl", f"net.ipv4.ip_unprivileged_port_start={lowest_port}")
    done = folder.path / "is-set-up"
    if not done.exists():
        await _as_root("systemctl", "disable", "--now", "nginx.service")  # The package's, at port 80.
        unit = _UNIT.format(user=getpass.getuser(), python=sys.executable, folder=folder)
        await _as_root("tee", f"/etc/systemd/system/{_SERVICE}", given=unit)
        await _as_root("systemctl", "enable", _SERVICE)
        done.touch()


async def _as_root(*command: str, given: str = "") -> None:
    await run("sudo", "-n", *command, given=given, seconds=600)
