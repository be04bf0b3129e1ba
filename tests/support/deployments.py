"""Real dstackd processes: one embedded server, or web, beat and two workers on PostgreSQL and Redis."""

import os
import signal
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import migrated
from tests.support.api import Api
from tests.support.forks import Fork
from tests.support.ports import free_port
from tests.support.waiting import wait_until

DSTACKD = Path(sys.executable).with_name("dstackd")
TOKEN = "the-admin-token"


def server_environment(folder, **settings):
    """Keywords are settings, as in `local_blocks=4`. None leaves one out."""
    # The web port plus 22 may be another test's, and public addresses are out of bounds.
    settings = {
        "ssh_port": 0,
        "catalogue_url": folder / "catalogue",
        "acme_directory": "https://127.0.0.1:1/",
        **{f"{provider}_endpoint": "http://127.0.0.1:1" for provider in ("nebius", "runpod", "vastai")},
    } | settings
    variables = {
        f"DSTACKD_{name.upper()}": str(value) for name, value in settings.items() if value is not None
    }
    # Its agent must not find this machine's own container engine.
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "DOCKER_HOST": f"unix://{folder}/engine",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        **variables,
    }


def kill_processes_of(folder):
    """End the agents and jobs that a test's server left running. Their command lines name the folder."""
    for process in psutil.process_iter(["cmdline"]):
        if any(argument.startswith(f"{folder}/") for argument in process.info["cmdline"] or ()):
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()


class Deployment:
    """Its database comes migrated, with no data. With `migrates`, the server finds none or an empty one."""

    FORKS = False  # Set for the tests. The benchmarks measure whole processes.
    START_SECONDS = 60

    def __init__(self, folder, commands, *, port, **settings):
        self.folder, self.commands = folder, commands
        self.data_dir = folder / "data"
        self.url = f"http://127.0.0.1:{port}"
        self.api = Api.over_http(self.url, TOKEN)
        defaults = {"admin_token": TOKEN, "local_blocks": 4, "data_dir": self.data_dir}
        self.environment = server_environment(folder, **defaults | settings)
        self.processes = {}

    @classmethod
    def embedded(cls, folder, *, migrates=False, **settings):
        if not (migrates or settings.keys() & {"database_url", "data_dir"}):
            migrated.add_sqlite_database(folder / "data")
        port = free_port()
        return cls(folder, {"up": ["up", "--port", str(port)]}, port=port, **settings)

    @classmethod
    def production(cls, folder, postgres, redis, *, migrates=False, **settings):
        database_url = postgres.create_database() if migrates else migrated.create_postgres_database(postgres)
        port = free_port()
        commands = {
            "web": ["web", "--port", str(port)],
            "beat": ["beat"],
            "worker-1": ["worker"],
            "worker-2": ["worker"],
        }
        urls = {"database_url": database_url, "redis_url": redis.url}
        return cls(folder, commands, port=port, **urls | settings)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        kill_processes_of(self.data_dir)

    def start(self, *names):
        """Start these processes, or all, and wait until they are ready."""
        marks = {name: self.launch(name) for name in names or self.commands}
        for name, mark in marks.items():
            wait_until(
                lambda name=name, mark=mark: self._is_ready(name, mark),
                timeout=self.START_SECONDS,
                what=f"{name} to start",
            )
        if marks.keys() & {"up", "web"}:
            with urllib.request.urlopen(f"{self.url}/healthcheck", timeout=30) as response:
                assert response.status == 200

    def launch(self, name):
        """Start one process without waiting. Return how long its log was."""
        mark, log = len(self.log(name)), self.folder / f"{name}.log"
        command, place = [DSTACKD, *self.commands[name]], {"env": self.environment, "cwd": self.folder}
        if self.FORKS:
            self.processes[name] = Fork(command, stdout=log, stderr=log, **place)
        else:
            with log.open("ab") as file:
                streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
                self.processes[name] = subprocess.Popen(command, **streams, **place)
        return mark

    def kill(self, *names, number=signal.SIGKILL):
        """End these processes, or all, and return their exit statuses."""
        doomed = [self.processes.pop(name) for name in names or list(self.processes)]
        for process in doomed:
            process.send_signal(number)
        return [process.wait(timeout=30) for process in doomed]

    def log(self, *names):
        paths = [self.folder / f"{name}.log" for name in names or self.commands]
        return "".join(path.read_text(errors="replace") for path in paths if path.exists())

    def _is_ready(self, name, mark):
        assert self.processes[name].poll() is None, self.log(name)
        return any(
            sign in self.log(name)[mark:] for sign in ("is ready", "Serving at", "Working on", "Beating")
        )
