"""A user of the dstack client with an account of their own, since OpenSSH finds `~` in the password file."""

import json
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.clients import Client, client_python
from tests.support.consoles import Console
from tests.support.ports import claim
from tests.support.waiting import wait_until

UID = 2001
# In a user namespace, so that it needs no root. Root's own files there may look like nobody's to ssh.
_LOG_IN = f"""
mount --bind "$HOME/.passwd" /etc/passwd
[ ! -d /etc/ssh/ssh_config.d ] || mount -t tmpfs none /etc/ssh/ssh_config.d
exec unshare --map-user={UID} --map-group={UID} "$@"
"""


class Researcher(Client):
    def __init__(self, version):
        super().__init__(version, Path(tempfile.mkdtemp(prefix="home-")))  # Short, for ssh's sockets.
        (self.home / ".passwd").write_text(f"ada:*:{UID}:{UID}::{self.home}:/bin/sh\n")
        (self.home / ".ssh").mkdir(0o700)  # The client would make it with a mode that shuts its owner out.
        self._consoles = ExitStack()

    def __enter__(self):
        # The client lets go of its local port for logs before ssh takes it, and every client tries the same.
        self._turn = wait_until(lambda: claim("researcher"), timeout=600, what="another researcher to leave")
        return self

    def __exit__(self, *_):
        self._consoles.close()
        for process in self.tunnels():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._turn.close()
        shutil.rmtree(self.home)

    def environment(self):
        path = f"{client_python(self.version).parent}:{super().environment()['PATH']}"
        return super().environment() | {"PATH": path, "TERM": "dumb"}

    def as_user(self, command):
        return ["unshare", "--map-root-user", "--mount", "sh", "-ec", _LOG_IN, "log-in", *command]

    def write(self, configuration):
        (self.home / ".dstack.yml").write_text(json.dumps({"type": "task", **configuration}))

    def run(self, *command, status=0):
        return self._run(command, status)

    def start(self, *command):
        console = Console(self.as_user(command), columns=400, env=self.environment(), cwd=self.home)
        return self._consoles.enter_context(console)

    def tunnels(self):
        """The ssh processes that their client has left in the background."""
        return [
            process
            for process in psutil.process_iter(["cmdline"])
            if any(
                argument.startswith(f"{self.home}/.dstack/ssh/") for argument in process.info["cmdline"] or ()
            )
        ]
