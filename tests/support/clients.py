"""The real dstack clients, each in its own virtual environment."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.forks import run_forked

CLIENT_VERSIONS = ("0.22.5", "0.20.7")
REPOSITORY = Path(__file__).parents[2]


def version_for(server):
    """Each kind of server gets one version. All four pairs would take minutes, in the client's start-up."""
    return CLIENT_VERSIONS["up" not in server.commands]


def client_python(version):
    python = REPOSITORY / ".clients" / version / "bin" / "python"
    assert python.exists(), f"dstack {version} is not installed. Run `make clients`."
    return python


def row(table, first_cell):
    """The one line of a printed table that starts so."""
    [line] = [line for line in table.splitlines() if line.split()[:1] == [first_cell]]
    return line


class Client:
    """One user's copy of a client. It works in its scratch `HOME`."""

    def __init__(self, version, home):
        self.version, self.home = version, home
        # Without a fresh mark here, the client asks its makers' server for the latest version.
        self._update_mark = home / ".cache" / ".dstack" / "cli" / "last_check"
        self._update_mark.parent.mkdir(parents=True, exist_ok=True)

    def sign_in(self, url, token, project="main"):
        """Write what `dstack project add` would, which saves a call."""
        config = self.home / ".dstack" / "config.yml"
        config.parent.mkdir(exist_ok=True)
        config.write_text(
            json.dumps({"projects": [{"name": project, "url": url, "token": token, "default": True}]})
        )
        return self

    def cli(self, *arguments, status=0):
        """Return all that `dstack` prints."""
        command = [client_python(self.version).with_name("dstack"), *arguments]
        return self._fork(command, status) if self._can_fork() else self._run(command, status)

    def apply(self, configuration, *arguments, status=0):
        """`dstack apply -d -y` of a task, unless it has another `type`."""
        (self.home / "run.dstack.yml").write_text(json.dumps({"type": "task", **configuration}))
        return self.cli("apply", "-f", "run.dstack.yml", "-d", "-y", *arguments, status=status)

    def script(self, source, *arguments):
        python = client_python(self.version)
        if self._can_fork():
            return self._fork([python.with_name("dstack"), *arguments], 0, source=source)
        return self._run([python, "-I", "-c", source, *arguments], 0)

    def environment(self):
        self._update_mark.touch()
        return {"PATH": os.environ["PATH"], "HOME": str(self.home), "COLUMNS": "400", "TZ": "UTC"}

    def as_user(self, command):
        return command

    def _can_fork(self):
        """It is too late for another account, or for variables that the client reads as it is imported."""
        return not self.as_user([]) and self.environment().keys() == Client.environment(self).keys()

    def _fork(self, command, status, **options):
        with tempfile.NamedTemporaryFile() as output:
            options |= {"stdout": output.name, "stderr": output.name}
            ended = run_forked(command, env=self.environment(), cwd=self.home, timeout=120, **options)
            return _output(subprocess.CompletedProcess(command, ended, output.read()), status)

    def _run(self, command, status):
        process = subprocess.run(
            self.as_user(command),
            env=self.environment(),
            cwd=self.home,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=120,
        )
        return _output(process, status)


def _output(process, status):
    output = process.stdout.decode(errors="replace")
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output
