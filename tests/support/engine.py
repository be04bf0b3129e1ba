"""A Docker engine for tests: the stand-in, or a real one if the developer asks for it."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

import yaml

from tests.support.waiting import wait_until

STAND_IN = Path(__file__).parents[1] / "standins/docker_engine"
SWAGGER = Path("/usr/share/gocode/src/github.com/docker/docker/api/swagger.yaml")


class EngineClient:
    """Looks at an engine without the agent's own client, which is under test."""

    def __init__(self, docker_host: str) -> None:
        self.docker_host = docker_host

    def request(self, method: str, target: str, body: object = None) -> tuple[int, Any]:
        content = "" if body is None else json.dumps(body)
        headers = f"Content-Type: application/json\r\nContent-Length: {len(content)}"
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(30)
            connection.connect(self.docker_host.removeprefix("unix://"))
            connection.sendall(f"{method} {target} HTTP/1.0\r\n{headers}\r\n\r\n{content}".encode())
            head, _, answer = b"".join(iter(lambda: connection.recv(65536), b"")).partition(b"\r\n\r\n")
        return int(head.split()[1]), json.loads(answer) if answer else None

    def containers(self, label: str = "dstackd.allocation") -> list[str]:
        """The allocation ids of the containers with this label, running or not."""
        query = urlencode({"all": "true", "filters": json.dumps({"label": [label]})})
        _, found = self.request("GET", f"/containers/json?{query}")
        return [each["Labels"]["dstackd.allocation"] for each in found]

    def inspect(self, allocation_id: object) -> Any:
        status, found = self.request("GET", f"/containers/dstackd-{allocation_id}/json")
        assert status == 200, found
        return found

    def volumes(self) -> set[str]:
        return {each["Name"] for each in self.request("GET", "/volumes")[1]["Volumes"] or ()}


def real_engine() -> EngineClient | None:
    """`DOCKER_HOST` alone is not consent: many developers have it set, to an engine that they care about."""
    if os.environ.get("DSTACKD_TEST_REAL_ENGINE") != "1":
        return None
    address = os.environ.get("DOCKER_HOST", "")
    assert address.startswith("unix://"), "DSTACKD_TEST_REAL_ENGINE needs a Unix socket in DOCKER_HOST."
    return EngineClient(address)


class StandInEngine(EngineClient):
    """Installs the stand-in in `folder`. Whoever runs its `command` also ends it."""

    def __init__(self, folder: Path, *, oldest_version: str = "1.12") -> None:
        super().__init__(f"unix://{folder}/docker.sock")
        self.folder, self._oldest_version = folder, oldest_version
        # A copy, since a test host's user may not be able to read the checkout.
        shutil.copytree(STAND_IN, folder / STAND_IN.name, copy_function=shutil.copyfile)
        (folder / STAND_IN.name).chmod(0o755)
        (folder / "swagger.json").write_text(_swagger_as_json())

    def command(self, python: object, folder: object) -> list[str]:
        """`folder` is its own, by the name that it has where the command runs."""
        module = [str(python), "-BS", "-m", STAND_IN.name]
        return ["env", "-C", str(folder), *module, str(folder), self._oldest_version]

    def answers(self) -> bool:
        try:
            return self.request("GET", "/version")[0] == 200
        except (FileNotFoundError, ConnectionRefusedError):
            return False

    def check_requests(self) -> None:
        """Fail if one has broken Docker's API description."""
        violations = self.folder / "violations"
        assert not violations.exists(), violations.read_text()

    def let_pulls_finish(self) -> None:
        (self.folder / "let-pulls-finish").touch()

    def take_registry_down(self) -> None:
        (self.folder / "registry-is-down").touch()


class LocalEngine(StandInEngine):
    """The stand-in as a child of this process."""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.check_requests()

    def start(self) -> None:
        self.process = subprocess.Popen(self.command(sys.executable, self.folder), stdin=subprocess.DEVNULL)
        wait_until(lambda: self.process.poll() is not None or self.answers(), what="the engine")
        assert self.process.poll() is None, "the stand-in engine exited"

    def stop(self) -> None:
        """End it with its containers."""
        self.process.terminate()
        self.process.wait(30)

    def restart(self, *, live_restore: bool) -> None:
        """Drop every connection and, without live restore, kill every container."""
        self.process.send_signal(signal.SIGHUP if live_restore else signal.SIGUSR1)


@cache
def _swagger_as_json() -> str:
    swagger = yaml.load(SWAGGER.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return json.dumps(swagger, default=str)
