"""What a test host runs on: namespaces of its own, or failing that a port of the loopback address.

A machine's folder holds its disk: `home`, `tmp`, `bin` and `run`.
"""

import getpass
import os
import signal
import subprocess
from contextlib import suppress
from ipaddress import ip_address, ip_network
from itertools import count
from pathlib import Path
from uuid import uuid4

import psutil

from tests.support.waiting import wait_until

SYSTEM_PATH = "/usr/bin:/bin:/usr/sbin:/sbin"

_BOOT = """
echo; read -r go
hostname "$1"
ip -batch run/interfaces
mount --no-mtab --all --fstab run/fstab
cd /
shift
"$@"
exit
"""
_FIREWALL = """
table inet outage {
    chain in { type filter hook input priority 0; iifname != lo drop; }
    chain out { type filter hook output priority 0; oifname != lo drop; }
}
"""


def in_namespace():
    """Whether this process is under `scripts/in-namespace`, where it may make bridges and mounts."""
    current = str(Path("/proc/self/ns/net").readlink())
    return os.geteuid() == 0 and os.environ.get("DSTACKD_TEST_NAMESPACE") == current


def _require_namespace():
    if not in_namespace():
        raise RuntimeError("This needs namespaces. Run it as root, under scripts/in-namespace.")


def _run(*command, text=""):
    process = subprocess.run(command, input=text, capture_output=True, text=True, env={"PATH": SYSTEM_PATH})
    if process.returncode:
        raise RuntimeError(f"{command}: {process.stderr}")


def send_signal(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Network:
    """A bridge. Only if it is `routed` can this process, and so a server, reach what is on it."""

    def __init__(self, *, routed):
        _require_namespace()
        for number in count(1):  # Other labs may share the namespace, and making the bridge takes the number.
            self.bridge = f"lab{number}"
            try:
                _run("ip", "link", "add", "name", self.bridge, "up", "type", "bridge")
                break
            except RuntimeError as error:
                if "File exists" not in str(error):
                    raise
        self.range = ip_network(f"10.{number}.0.0/16")
        self.gateway = str(self.range[1]) if routed else None
        self._numbers = count(2)
        if routed:
            # Left to itself, a bridge changes its hardware address as ports come and go.
            _run("ip", "link", "set", "dev", self.bridge, "address", _hardware_address(self.gateway))
            _run("ip", "address", "add", f"{self.gateway}/16", "dev", self.bridge)

    def __contains__(self, address):
        return ip_address(address) in self.range

    def new_address(self):
        return str(self.range[next(self._numbers)])

    def remove(self):
        _run("ip", "link", "delete", "dev", self.bridge)


def _hardware_address(address):
    return f"02:00:{ip_address(address).packed.hex(':')}"


class NamespaceMachine:
    uid = 2000

    def __init__(self, folder, addresses, *, disk_mib=None, hidden=(), user="lab"):
        """`addresses` has one for each `Network` that it is on. The `hidden` files cannot be run."""
        _require_namespace()
        self.folder, self._addresses, self._hidden, self.user = folder, addresses, hidden, user
        self.home = folder / "home" / self.user
        self._unshare, self._init, self._cables = None, None, []
        if disk_mib is not None:
            _run("mount", "-t", "tmpfs", "-o", f"size={disk_mib}m,mode=755", "disk", folder / "home")
        for name in ("sshd", "proc"):
            (folder / "run" / name).mkdir(0o755)
        (folder / "run/passwd").write_text(
            "root:*:0:0::/root:/bin/sh\n"
            "sshd:*:100:65534::/run/sshd:/usr/sbin/nologin\n"
            f"{self.user}:*:{self.uid}:{self.uid}::/home/{self.user}:/bin/bash\n"
        )
        (folder / "run/group").write_text(f"root:*:0:\nnogroup:*:65534:\n{self.user}:*:{self.uid}:\n")

    def inside(self, path):
        """The machine's own name for a path in its folder."""
        relative = path.relative_to(self.folder)
        return Path("/usr/local" if relative.parts[0] == "bin" else "/") / relative

    def give_to_user(self, path):
        os.chown(path, self.uid, self.uid)

    def boot(self, command, log):
        (self.folder / "run/boot_id").write_text(f"{uuid4()}\n")
        (self.folder / "run/fstab").write_text(self._mounts())
        (self.folder / "run/interfaces").write_text(self._interfaces())
        namespaces = ["--net", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"]
        self._unshare = subprocess.Popen(
            ["unshare", *namespaces, "sh", "-ec", _BOOT, "init", self.folder.name, *command],
            cwd=self.folder,
            env={"PATH": SYSTEM_PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
        )
        with self._unshare.stdin, self._unshare.stdout:
            assert self._unshare.stdout.readline(), Path(log.name).read_text()
            (self._init,) = psutil.Process(self._unshare.pid).children()
            self._plug_in()
            self._unshare.stdin.write(b"go\n")

    def is_on(self):
        return self._unshare is not None and self._unshare.poll() is None

    def processes(self):
        return self._init.children(recursive=True) if self.is_on() else []

    def as_user(self, command):
        enter = ["nsenter", f"--target={self._init.pid}", "--net", "--pid", "--mount", "--uts"]
        become = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", "--clear-groups"]
        return [*enter, *become, *command]

    def set_firewall(self, *, closed):
        rules = _FIREWALL if closed else "flush ruleset"
        _run("nsenter", f"--target={self._init.pid}", "--net", "nft", "-f", "-", text=rules)

    def halt(self, *, silently):
        """`silently`: its peers are not told that their connections have ended."""
        if not self.is_on():
            return
        if not silently:
            self._init.suspend()  # Or it would end with its command, before the cables are out.
            doomed = self.processes()
            send_signal(doomed, signal.SIGSTOP)  # Or one could see another die, and tell of it.
            send_signal(doomed, signal.SIGKILL)
            wait_until(lambda: not any(map(is_alive, doomed)), what="the host's processes to die")
        # The kernel would take the cables away too, but only once the last socket has timed out.
        _run("ip", "-batch", "-", text="".join(f"link set dev {cable} down\n" for cable in self._cables))
        self._init.kill()
        self._unshare.wait()

    def remove(self):
        self.halt(silently=True)
        if (self.folder / "home").is_mount():
            _run("umount", "--lazy", self.folder / "home")

    def _mounts(self):
        sources = {
            "/proc/sys/kernel/random/boot_id": "run/boot_id",
            "/etc/passwd": "run/passwd",
            "/etc/group": "run/group",
            **dict.fromkeys(self._hidden, "/dev/null"),
            "/usr/local/bin": "bin",
            "/home": "home",
            "/run": "run",
            "/tmp": "tmp",  # Last, as it covers the folder itself.
        }
        binds = "".join(f"{self.folder / source} {target} none bind\n" for target, source in sources.items())
        # A container can have a /proc only if its host has a whole one, and our boot id covers part of that.
        return f"{binds}proc /run/proc proc nosuid,nodev,noexec\n"

    def _interfaces(self):
        lines = ["link set dev lo up"]
        for number, (network, address) in enumerate(self._addresses.items()):
            lines += [f"address add {address}/16 dev eth{number}", f"link set dev eth{number} up"]
            if network.gateway:
                lines.append(f"route add default via {network.gateway}")
        return "\n".join([*lines, ""])

    def _plug_in(self):
        self._cables = [f"v{uuid4().hex[:12]}" for _ in self._addresses]
        lines = [
            f"link add name {self._cables[number]} master {network.bridge} up type veth "
            f"peer name eth{number} address {_hardware_address(address)} netns {self._init.pid}\n"
            for number, (network, address) in enumerate(self._addresses.items())
        ]
        _run("ip", "-batch", "-", text="".join(lines))


class LoopbackMachine:
    """Shares all but its home folder with this process. It keeps its boot id, and cannot be cut off."""

    def __init__(self, folder):
        self.folder, self.user = folder, getpass.getuser()
        self.home = folder / "home" / self.user
        self._first = None
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(0o755, exist_ok=True)  # Run by root, sshd does not start without it.

    def inside(self, path):
        return path

    def give_to_user(self, path):
        pass

    def boot(self, command, log):
        self._first = subprocess.Popen(command, env={}, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def is_on(self):
        return self._first is not None and self._first.poll() is None

    def processes(self):
        if not self.is_on():
            return []
        # Those that left sshd's tree still have the home folder that it gave them.
        roots = [
            process
            for process in psutil.process_iter(["environ"])
            if process.pid == self._first.pid or (process.info["environ"] or {}).get("HOME") == str(self.home)
        ]
        found = set(roots)
        for root in roots:
            with suppress(psutil.NoSuchProcess):
                found.update(root.children(recursive=True))
        return list(found)

    def as_user(self, command):
        return command

    def set_firewall(self, *, closed):
        raise RuntimeError("A host on the loopback address cannot be cut off. Use scripts/in-namespace.")

    def halt(self, *, silently):
        if self.is_on():
            send_signal(self.processes(), signal.SIGKILL)
            self._first.wait()

    def remove(self):
        self.halt(silently=True)
