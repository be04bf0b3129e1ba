"""Plays the link's part against the real bundle."""

import hashlib
import os
import select
import subprocess
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import uuid4

import psutil

from fleets.agent.protocol import PIECE_BYTES, Assignment, Blob, Desired, FrameDecoder, Workload, encode_frame
from fleets.link.bundle import agent_bundle
from tests.support.waiting import wait_until

AGENT_PYTHON = os.environ.get("DSTACKD_TEST_AGENT_PYTHON", sys.executable)
PATIENCE_SECONDS = 60
TIME_TO_SET_A_TRAP = 7  # In seconds: a limit that a stalled job still gets ready within.
FOREVER = "sleep 600"

Message = dict[str, Any]


def workload(script: str = "true", **fields: Any) -> Workload:
    defaults: Any = {
        "container": None,
        "argv": ["/bin/bash", "-c", script],
        "env": {},
        "working_dir": None,
        "files": {},
        "code": None,
        "peers": None,
        "cpus": None,
        "gpus": [],
        "gpu_vendor": None,
        "max_seconds": None,
        "stop_seconds": None,
        "log_bytes_per_hour": None,
    }
    result: Workload = defaults | fields
    return result


def is_gone(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Host:
    """A state directory, and what the server wants on it."""

    def __init__(self, root: Path) -> None:
        self.state_dir = root / "state"
        self.bundle = root / agent_bundle().name
        self.docker_host = f"unix://{root}/no-engine"  # Never this machine's own, unless a test says so.
        self.allocations: dict[str, Assignment] = {}
        self.blobs: dict[str, bytes] = {}
        self.epoch = 1
        self.generation = 0
        self._links: list[Link] = []

    def connect(self, *, wrapper: Sequence[str] = (), **popen: Any) -> "Link":
        self.bundle.write_bytes(agent_bundle().content)
        command = [*wrapper, AGENT_PYTHON, "-I", "-S", str(self.bundle), str(self.state_dir)]
        popen["env"] = {**popen.get("env", os.environ), "DOCKER_HOST": self.docker_host}
        self._links.append(Link(self, command, popen))
        return self._links[-1]

    def assign(self, job: Workload | None, desired: Desired = "run") -> str:
        job_id = str(uuid4())
        self.allocations[job_id] = {"desired": desired, "workload": job, "output_offset": 0}
        return job_id

    def store(self, content: bytes) -> Blob:
        digest = hashlib.sha256(content).hexdigest()
        self.blobs[digest] = content
        return {"hash": digest, "size": len(content)}

    def folder(self, job_id: str) -> Path:
        return self.state_dir / "workloads" / job_id

    def is_empty(self) -> bool:
        return not [*self.state_dir.glob("workloads/*"), *self.state_dir.glob("trash/*")]

    def clean_up(self) -> None:
        for link in self._links:
            link.kill()
        if not self._have_all_ended():
            self.allocations.clear()
            self.epoch += 1000
            link = self.connect()
            link.sync()
            wait_until(self._have_all_ended)
            link.kill()

    def _have_all_ended(self) -> bool:
        return all((folder / "ending").exists() for folder in self.state_dir.glob("workloads/*"))


class Link:
    """One agent process. Every frame read from it is checked for its place in the order."""

    def __init__(self, host: Host, command: list[str], popen: dict[str, Any]) -> None:
        self.host = host
        self.acknowledges = True
        self.pieces_left = float("inf")  # After so many, fetches go unanswered.
        self.messages: list[Message] = []
        self.output: dict[str, bytearray] = defaultdict(bytearray)
        self._offsets: dict[str, int] = {}
        self._decoder = FrameDecoder()
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True, **popen
        )
        assert self.process.stdin
        assert self.process.stdout
        self.stdin, self.stdout = self.process.stdin, self.process.stdout
        self.read_until(lambda: self.messages)
        self.hello = self.messages[0]

    def send(self, message: Any, payload: bytes = b"") -> None:
        self.stdin.write(encode_frame(message, payload))
        self.stdin.flush()

    def sync(self, **overrides: Any) -> None:
        host = self.host
        host.generation += 1
        for job_id, assignment in host.allocations.items():
            self._offsets.setdefault(job_id, assignment["output_offset"])
        stamp = {"epoch": host.epoch, "generation": host.generation}
        sync = {"type": "sync", "sample_seconds": 3600, "allocations": host.allocations}
        self.send(sync | stamp | overrides)

    def start(self, script: str = "true", **fields: Any) -> str:
        job_id = self.host.assign(workload(script, **fields))
        self.sync()
        return job_id

    def run(self, script: str = "true", **fields: Any) -> tuple[Message, bytes]:
        job_id = self.start(script, **fields)
        return self.ended(job_id), bytes(self.output[job_id])

    def desire(self, job_id: str, desired: Desired) -> None:
        self.host.allocations[job_id]["desired"] = desired
        self.sync()

    def release(self, job_id: str) -> None:
        del self.host.allocations[job_id]
        self.sync()

    def ping(self) -> None:
        """Return once the agent has handled all that was sent before."""
        seen = len(self.received("pong"))
        self.send({"type": "ping"})
        self.read_until(lambda: len(self.received("pong")) > seen)

    def received(self, kind: str, job_id: str | None = None) -> list[Message]:
        return [each for each in self.messages if each["type"] == kind and job_id in (None, each.get("id"))]

    def wait_for(self, kind: str, job_id: str | None = None) -> Message:
        self.read_until(lambda: self.received(kind, job_id))
        return self.received(kind, job_id)[0]

    def ended(self, job_id: str) -> Message:
        return self.wait_for("ended", job_id)

    def wait_for_text(self, job_id: str, text: bytes) -> None:
        self.read_until(lambda: text in self.output[job_id])

    def processes(self, job_id: str, count: int = 1) -> list[psutil.Process]:
        """The live processes whose ids the job printed first, one a line."""
        self.read_until(lambda: self.output[job_id].count(b"\n") >= count)
        return [psutil.Process(int(line)) for line in self.output[job_id].splitlines()[:count]]

    def read_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            ready, _, _ = select.select([self.stdout], [], [], max(deadline - time.monotonic(), 0))
            assert ready, f"nothing more came after {self.messages[-5:]}"
            data = os.read(self.stdout.fileno(), 1024 * 1024)
            assert data, f"the agent exited after {self.messages[-5:]}"
            for message, payload in self._decoder.feed(data):
                self._accept(message, payload)

    def is_silent_for(self, *, seconds: float) -> bool:
        return not select.select([self.stdout], [], [], seconds)[0]

    def hang_up(self) -> None:
        self.stdin.close()
        assert self.process.wait(PATIENCE_SECONDS) == 0

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.stdout.close()
        with suppress(BrokenPipeError):
            self.stdin.close()

    def _accept(self, message: Message, payload: bytes) -> None:
        if "id" in message:
            job_id = message["id"]
            assert not self.received("ended", job_id)
            after_start = message.get("started", message["type"] == "output")
            assert bool(self.received("started", job_id)) == after_start
        if message["type"] == "output":
            data = zlib.decompress(payload)
            assert message["offset"] == self._offsets[job_id] + len(self.output[job_id])
            assert message["size"] == len(data) > 0
            self.output[job_id] += data
            if self.acknowledges:
                self.send({"type": "ack", "size": len(data)})
        if message["type"] == "fetch" and self.pieces_left > 0:
            self.pieces_left -= 1
            blob, offset = self.host.blobs.get(message["hash"], b""), message["offset"]
            self.send({"type": "piece"}, blob[offset : offset + PIECE_BYTES])
        self.messages.append(message)
