"""A Docker engine for tests: the stand-in as a process, or a real one that `DOCKER_HOST` names."""

import json
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

from tests.support.waiting import wait_until

REPOSITORY = Path(__file__).parents[2]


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


class StandInEngine(EngineClient):
    """`wrapper` goes before the command, to run it as another user or in a namespace. It must exec."""

    def __init__(self, folder: Path, *, wrapper: Sequence[str] = (), oldest_version: str = "1.12") -> None:
        self.folder = folder
        self.socket = folder / "docker.sock"
        module = [sys.executable, "-B", "-m", "tests.standins.docker_engine"]
        self._command = [*wrapper, *module, str(self.socket), str(folder), oldest_version]
        super().__init__(f"unix://{self.socket}")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        self.process = subprocess.Popen(self._command, cwd=REPOSITORY, stdin=subprocess.DEVNULL)
        wait_until(self._answers)

    def stop(self) -> None:
        """End it with its containers, and fail if a request broke Docker's API description."""
        self.process.terminate()
        self.process.send_signal(signal.SIGCONT)
        self.process.wait(30)
        violations = self.folder / "violations"
        assert not violations.exists(), violations.read_text()

    def restart(self, *, live_restore: bool) -> None:
        """Drop every connection and, without live restore, kill every container."""
        self.process.send_signal(signal.SIGHUP if live_restore else signal.SIGUSR1)

    def let_pulls_finish(self) -> None:
        (self.folder / "let-pulls-finish").touch()

    def take_registry_down(self) -> None:
        (self.folder / "registry-is-down").touch()

    def _answers(self) -> bool:
        assert self.process.poll() is None, "the stand-in engine exited"
        try:
            return self.request("GET", "/version")[0] == 200
        except (FileNotFoundError, ConnectionRefusedError):
            return False
