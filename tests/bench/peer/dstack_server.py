"""dstack's own server on PostgreSQL, with one stand-in host. Prints its figures as JSON.

It runs under a `scripts/in-namespace` of its own, so it reaches nothing, and all that it starts ends with it.
"""

import json
import shlex
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.bench import load
from tests.bench.peer.scenarios import BLOCKS, Sizes, measure
from tests.support.api import Api
from tests.support.clients import REPOSITORY
from tests.support.keys import Key
from tests.support.machines import SYSTEM_PATH, in_namespace
from tests.support.services import Postgres
from tests.support.waiting import wait_until

DSTACK = REPOSITORY / ".peer/bin/dstack"
HOST = [sys.executable, "-I", str(Path(__file__).with_name("host.py"))]
PORT, SSH_PORT = 3000, 2222
TOKEN = "bench"


class DstackServer:
    def __init__(self, folder, postgres):
        self.folder, self.url = folder, f"http://127.0.0.1:{PORT}"
        self.api = Api.over_http(self.url, TOKEN)
        self.processes = {}
        # Nothing is inherited, and dstack reports to Sentry or OpenTelemetry only if a variable says where.
        self._environment = {
            "PATH": SYSTEM_PATH,
            "HOME": str(folder),
            "AWS_EC2_METADATA_DISABLED": "true",
            "NO_GCE_CHECK": "true",
            "GPUHUNT_CATALOG_URL": (folder / "no-catalogue").as_uri(),
            "DSTACK_DEFAULT_CREDS_DISABLED": "1",
            "DSTACK_DATABASE_URL": postgres.create_database().replace("postgresql:", "postgresql+asyncpg:"),
        }

    def start(self):
        key = self._start_host()
        checked = self.folder / ".cache/.dstack/cli/last_check"  # Or the command would look for updates.
        checked.parent.mkdir(parents=True)
        checked.touch()
        command = [DSTACK, "server", "--port", str(PORT), "--token", TOKEN, "--yes"]
        self.processes["server"] = self._launch("server", command)
        wait_until(lambda: self._slots() is not None, timeout=600, what="dstack to start")
        hosts = [{"hostname": "127.0.0.1", "blocks": BLOCKS}]
        ssh = {"user": "root", "port": SSH_PORT, "identity_file": str(key.path), "hosts": hosts}
        fleet = self.folder / "fleet.dstack.yml"
        fleet.write_text(json.dumps({"type": "fleet", "name": "bench", "ssh_config": ssh}))
        assert self._launch("apply", [DSTACK, "apply", "-f", fleet, "--yes", "--detach"]).wait() == 0
        wait_until(lambda: self._slots() == (BLOCKS, 0), timeout=300, what="dstack's host")

    def log(self):
        return "".join(path.read_text(errors="replace")[-3000:] for path in self.folder.glob("*.log"))

    def _start_host(self):
        """Return the key that it accepts."""
        key = Key(self.folder / "key")
        (self.folder / "authorized_keys").write_text(f"{key.public}\n")
        settings = {
            "ListenAddress": f"127.0.0.1:{SSH_PORT}",
            "HostKey": Key(self.folder / "host_key").path,
            "AuthorizedKeysFile": self.folder / "authorized_keys",
            "AuthenticationMethods": "publickey",
            "ForceCommand": shlex.join([*HOST, "shell", str(self.folder), str(BLOCKS)]),
            "Subsystem": "sftp /usr/lib/openssh/sftp-server",
            "MaxStartups": 200,
            "PidFile": "none",
            "StrictModes": "no",
        }
        config = self.folder / "sshd_config"
        config.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        Path("/run/sshd").mkdir(exist_ok=True)
        self._launch("sshd", ["/usr/sbin/sshd", "-De", "-f", config])
        self._launch("host", [*HOST, "serve"])
        return key

    def _launch(self, name, command):
        with (self.folder / f"{name}.log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(command, env=self._environment, cwd=self.folder, **streams)

    def _slots(self):
        assert self.processes["server"].poll() is None, "dstack has ended"
        with suppress(OSError):
            return load.Client(self.url, TOKEN).slots()


def has_only_loopback():
    interfaces = psutil.net_if_addrs().items()
    families = (socket.AF_INET, socket.AF_INET6)
    return {name for name, addresses in interfaces if any(it.family in families for it in addresses)} == {
        "lo"
    }


def main(folder, sizes):
    if not (in_namespace() and has_only_loopback()):
        sys.exit("dstack's server runs only with a network of its own. Run `make bench` as root.")
    with Postgres(durable=True) as postgres:
        server = DstackServer(Path(folder), postgres)
        try:
            server.start()
            print(json.dumps(measure(server, [postgres], Sizes(**json.loads(sizes)))))
        except Exception as error:
            error.add_note(server.log())
            raise
        finally:
            for process in server.processes.values():
                process.kill()


if __name__ == "__main__":
    main(*sys.argv[1:])
