"""OpenSSH, configured for one job as the dstack client would, which spares a test the client's start-up."""

import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from websockets.sync.client import connect

from tests.support.api import latest
from tests.support.consoles import Console
from tests.support.ports import free_port
from tests.support.waiting import wait_until

_CONFIG = """
Host gate
  HostName {hostname}
  Port {port}
  User {username}
Host job
  HostName job.invalid
  ProxyJump gate
Host *
  IdentityFile {key}
  IdentitiesOnly yes
  StrictHostKeyChecking no
  UserKnownHostsFile /dev/null
  BatchMode yes
  LogLevel INFO
"""


class Attachment:
    """The job's name is `job`. It signs in as the user of `api`, or with the private `key`."""

    def __init__(self, api, run, *, job=0, key=None, **endpoint):
        self._stack = ExitStack()
        self.folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        proxy = wait_until(lambda: latest(api.get(run), job)["job_provisioning_data"])["ssh_proxy"]
        (self.folder / "key").touch(0o600)
        (self.folder / "key").write_text(key or api.post("/api/users/get_my_user")["ssh_private_key"])
        (self.folder / "config").write_text(_CONFIG.format(**proxy | endpoint, key=self.folder / "key"))
        self.options = ["-F", str(self.folder / "config")]
        self.ssh = ["ssh", *self.options]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stack.close()

    def call(self, *command, stdin=b""):
        """Run a program here. Its errors come without ssh's note on each new host key."""
        process = subprocess.run(command, input=stdin, capture_output=True, timeout=60, cwd=self.folder)
        lines = process.stderr.splitlines(keepends=True)
        process.stderr = b"".join(line for line in lines if not line.startswith(b"Warning: Permanently"))
        return process

    def attempt(self, command, **options):
        return self.call(*self.ssh, "job", command, **options)

    def run(self, command, **options):
        process = self.attempt(command, **options)
        assert process.returncode == 0, process
        return process.stdout.decode()

    def console(self, *arguments, **size):
        environment = os.environ | {"TERM": "vt220"}
        return self._stack.enter_context(Console([*self.ssh, *arguments], env=environment, **size))

    def stuck_session(self):
        """Return the console of a `sleep 500` whose input has backed up all the way to the client."""
        flood = 'i=0; while head -c 100000 /dev/zero; do echo $((i += 1)) > sent; done | exec "$@"'
        command = ["sh", "-c", flood, "sh", *self.ssh, "job", "echo pid $$; exec sleep 500"]
        console = self._stack.enter_context(Console(command, cwd=self.folder))
        sent = self.folder / "sent"
        wait_until(lambda: sent.exists() and int(sent.read_text() or 0) > 40, what="the windows to fill")
        return console

    def forward(self, port, host="localhost"):
        """Return the local port."""
        return self.tunnel("-L", f":{host}:{port}")[0]

    def tunnel(self, flag, target=""):
        """Return the local port and ssh's console."""
        port = free_port()
        ready = ["-o", "PermitLocalCommand=yes", "-o", "LocalCommand=echo listening"]
        console = self.console("-N", flag, f"127.0.0.1:{port}{target}", *ready, "job")
        console.expect("listening")
        return port, console

    def logs(self, query="", **options):
        url = f"ws://localhost:{self.forward(10999)}/logs_ws{query}"
        return self._stack.enter_context(connect(url, proxy=None, open_timeout=60, **options))


def exchange(port, request):
    """Send all, close that direction, and return all that comes."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        reply = b""
        with suppress(ConnectionError):
            connection.sendall(request)
            with suppress(OSError):  # After a reset it says "not connected", which is no `ConnectionError`.
                connection.shutdown(socket.SHUT_WR)
            while data := connection.recv(2**20):
                reply += data
        return reply
