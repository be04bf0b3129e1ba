"""SSH hosts for tests: real OpenSSH servers that can be cut off, frozen, rebooted and looked into.

Under `scripts/in-namespace` each is a machine of its own on a bridge. Elsewhere each is a loopback port.
"""

import os
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from tests.support.container_hosts import ContainerMachine
from tests.support.engine import STAND_IN, StandInEngine
from tests.support.gpus import StandinGpus
from tests.support.keys import Key
from tests.support.machines import (
    SYSTEM_PATH,
    LoopbackMachine,
    NamespaceMachine,
    Network,
    in_namespace,
    is_alive,
    send_signal,
)
from tests.support.ports import free_port
from tests.support.waiting import wait_until

_SSHD = shutil.which("sshd", path=SYSTEM_PATH) or "sshd"
_PYTHON = Path("/usr/bin/python3")


class Lab:
    """Makes hosts, and on leaving its `with` ends them and all that they run."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="dstackd-lab-"))
        self.network = Network(routed=True) if in_namespace() else None
        self.second_network = Network(routed=False) if in_namespace() else None
        self.key = Key(self.folder / "key")
        self._hosts, self._containers, self._numbers = [], [], count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.clear()
        for network in filter(None, (self.network, self.second_network)):
            network.remove()
        shutil.rmtree(self.folder)

    def clear(self):
        """End every host. Later ones get other addresses."""
        doomed, self._hosts = self._hosts, []
        machines, self._containers = [*(host.machine for host in doomed), *self._containers], []
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda machine: machine.remove(), machines))
        for engine in filter(None, (host.engine for host in doomed)):
            engine.check_requests()

    def new_key(self, key_type="ed25519", **options):
        return Key(self.folder / f"key-{next(self._numbers)}", key_type, **options)

    def hosts(self, number, **options):
        with ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda _: self.host(**options), range(number)))

    def jump_host(self, **options):
        return self.host(second_network=in_namespace(), **options)

    def container(self, network="public", **image):
        """One that is not started yet. Its `network` may also be "private", the second alone, or "both"."""
        folder = self.folder / f"container-{next(self._numbers)}"
        for name in ("bin", "run"):
            (folder / name).mkdir(parents=True)
        networks = [self.network] * (network != "private") + [self.second_network] * (network != "public")
        machine = ContainerMachine(folder, {each: each.new_address() for each in networks}, **image)
        self._containers.append(machine)
        return machine

    def host(
        self,
        *,
        port=None,
        key_type=None,
        jump=None,
        second_network=False,
        in_place_of=None,
        disk_mib=None,
        python=True,
        user="lab",
        **software,
    ):
        """Start a host, and wait until it listens. `Host.install` takes the `software`.

        It accepts the lab's key, or with `key_type` only one of its own. Behind a `jump` host it is on the
        second network alone. `in_place_of` names a host that is off, whose address and port it takes.
        """
        if (second_network or disk_mib) and not in_namespace():
            raise RuntimeError("A second network or a disk of its own needs scripts/in-namespace.")
        folder = self.folder / f"host-{next(self._numbers)}"
        for name in ("home", "tmp", "bin", "run"):
            (folder / name).mkdir(parents=True)
            (folder / name).chmod(0o1777 if name == "tmp" else 0o755)
        port = in_place_of.port if in_place_of else port
        if in_namespace():
            networks = [self.second_network] if jump else [self.network]
            networks += [self.second_network] if second_network else []
            addresses = {network: network.new_address() for network in networks}
            addresses |= {networks[0]: in_place_of.address} if in_place_of else {}
            hidden = [] if python else [_PYTHON.resolve()]
            machine = NamespaceMachine(folder, addresses, disk_mib=disk_mib, hidden=hidden, user=user)
            addresses, port = list(addresses.values()), port or 22
        else:
            machine, addresses, port = LoopbackMachine(folder), ["127.0.0.1"], port or free_port()
        host = Host(machine, addresses, port, self.new_key(key_type) if key_type else self.key, jump)
        self._hosts.append(host)
        host.install(python=python, **software)
        host.power_on()
        return host


class Host:
    """`home` and `tmp` are its folders as this process sees them, whether it is on, off or frozen."""

    def __init__(self, machine, addresses, port, key, jump):
        self.machine, self.addresses, self.port, self.key, self.jump = machine, addresses, port, key, jump
        self.address, self.user, self.folder = addresses[0], machine.user, machine.folder
        self.home, self.tmp = machine.home, machine.folder / "tmp"
        self.docker_socket = self.folder / "run/engine/docker.sock"
        self.host_key = Key(self.folder / "run/host_key")
        self.environment, self._daemons, self._installed = {}, [], set()
        self.engine = None

    def install(
        self, *, python=True, engine=False, banner=None, profile=None, programs=None, environment=None
    ):
        """`profile` is shell text run at each login. `programs` maps names on PATH to their text or path.

        With `engine`, the stand-in for Docker starts at every boot, and `self.engine` looks into it.
        """
        inside, run = self.machine.inside, self.folder / "run"
        for folder in (self.home, self.docker_socket.parent):
            folder.mkdir()
            self.machine.give_to_user(folder)
        if engine:
            self.engine = StandInEngine(self.docker_socket.parent)
            self._daemons.append(self.engine.command(_PYTHON, inside(self.engine.folder)))
        if profile is not None:
            (self.home / ".bashrc").write_text(profile)
        for name, program in (programs or {}).items():
            self.add_program(name, program)
        if not python:
            for name in {path.name for path in Path("/usr/bin").iterdir()} - set(programs or ()):
                if not name.startswith("python"):
                    (self.folder / "bin" / name).symlink_to(f"/usr/bin/{name}")
        self.environment = {
            "HOME": inside(self.home),
            "TMPDIR": inside(self.tmp),
            "PATH": f"{inside(self.folder / 'bin')}{':/usr/bin:/bin' if python else ''}",
            "DOCKER_HOST": f"unix://{inside(self.docker_socket)}",
            **(environment or {}),
        }
        (run / "banner").write_text(banner or "")
        (run / "authorized_keys").write_text(f"{self.key.public}\n")
        key_files = (run / "authorized_keys", self.home / ".ssh/authorized_keys")
        settings = {
            "ListenAddress": f"{'0.0.0.0' if in_namespace() else self.address}:{self.port}",
            "HostKey": inside(self.host_key.path),
            "AuthorizedKeysFile": " ".join(str(inside(path)) for path in key_files),
            "Banner": inside(run / "banner") if banner else "none",
            "SetEnv": " ".join(f'"{name}={value}"' for name, value in self.environment.items()),
            "AuthenticationMethods": "publickey",
            "MaxStartups": 200,
            "PermitUserRC": "no",
            "PidFile": "none",
            "StrictModes": "no",
        }
        (run / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        self._installed = set(self.files())

    def add_program(self, name, program):
        path = self.folder / "bin" / name
        path.write_bytes(program.read_bytes() if isinstance(program, Path) else program.encode())
        path.chmod(0o755)

    def add_gpus(self, vendor="nvidia", count=1, **card):
        return StandinGpus(self.folder / "bin", vendor, count, **card)

    def entry(self, *, inline=True, **fields):
        """Its item of `ssh_config.hosts`, for the API, or without `inline` for a configuration file."""
        jump = {"proxy_jump": self.jump.entry(inline=inline)} if self.jump else {}
        login = {"hostname": self.address, "port": self.port, "user": self.user}
        return login | self.key.fields(inline=inline) | jump | fields

    def run(self, *command):
        """Run a command on it as its user, not through sshd, and return the output."""
        return subprocess.check_output(self._as_user(command), stdin=subprocess.DEVNULL, text=True)

    def start_daemon(self, *command):
        """Start a command on it as its user, now and at every boot. Its output goes to the `log`."""
        self._daemons.append(command)
        self._launch(command)

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def files(self):
        """What has appeared in its home folder and /tmp since it was installed."""
        found = [
            Path(parent, name)
            for top in (self.home, self.tmp)
            for parent, folders, files in os.walk(top)
            for name in folders + files
        ]
        return sorted(set(found) - self._installed)

    def processes(self):
        """Those that run on it, without sshd's own and the container engine."""
        return self.select(
            lambda process: not process.name().startswith("sshd") and STAND_IN.name not in process.cmdline()
        )

    def commands(self):
        """The command lines of its `processes`."""
        lines = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                lines.append(" ".join(process.cmdline()))
        return lines

    def cut_off(self):
        self.machine.set_firewall(closed=True)

    def restore(self):
        self.machine.set_firewall(closed=False)

    def drop_connections(self):
        sessions = self.select(lambda process: process.name().startswith("sshd") and process != self._sshd)
        send_signal(sessions, signal.SIGKILL)

    def freeze(self):
        """Stop every process. Its kernel still accepts connections."""
        stopped = set()
        while running := set(self.machine.processes()) - stopped:
            send_signal(running, signal.SIGSTOP)
            stopped |= running

    def thaw(self):
        send_signal(self.machine.processes(), signal.SIGCONT)

    def power_off(self):
        """Pull the plug: nobody is told."""
        self.machine.halt(silently=True)

    def power_on(self):
        with (self.folder / "log").open("ab") as log:
            mark = len(self.log())
            self.machine.boot([_SSHD, "-De", "-f", self.machine.inside(self.folder / "run/sshd_config")], log)
        self._wait_until_listening(mark)
        self._sshd = min(self.select(lambda process: process.name() == "sshd"), key=_depth)
        for command in self._daemons:
            self._launch(command)
        if self.engine:
            wait_until(self.engine.answers, what="the host's engine")

    def reboot(self):
        self.machine.halt(silently=False)
        self.power_on()

    def replace_host_key(self):
        """Connections that are open stay so."""
        self.host_key, mark = Key(self.host_key.path), len(self.log())
        self._sshd.send_signal(signal.SIGHUP)
        self._wait_until_listening(mark)

    def _wait_until_listening(self, mark):
        wait_until(lambda: "Server listening" in self.log()[mark:] or not self.machine.is_on(), what="sshd")
        assert self.machine.is_on(), self.log()

    def select(self, wanted):
        found = []
        for process in self.machine.processes():
            with suppress(psutil.NoSuchProcess):
                if is_alive(process) and wanted(process):
                    found.append(process)
        return found

    def _as_user(self, command):
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        return self.machine.as_user(["env", "-i", "-C", self.environment["HOME"], *variables, *command])

    def _launch(self, command):
        with (self.folder / "log").open("ab") as log:
            detached = self._as_user(["setsid", "--fork", *command])
            subprocess.run(detached, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=True)


def _depth(process):
    with suppress(psutil.NoSuchProcess):
        return len(process.parents())
    return float("inf")
