"""Many SSH hosts in one process, for load: each is a loopback port with an agent that runs nothing.

The SSH and the agent's protocol are real, so a server cannot tell. A workload starts at once, prints a line
now and then, and runs until it is stopped.
"""

import argparse
import asyncio
import json
import random
import shlex
import subprocess
import sys
import warnings
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from fleets.agent.protocol import OUTPUT_WINDOW_BYTES, FrameDecoder, encode_frame

with warnings.catch_warnings(action="ignore"):  # It names algorithms that `cryptography` deprecates.
    import asyncssh

LINE_SECONDS = 10


@contextmanager
def simulated_hosts(count, key):
    """Start them in a process of their own, and yield their entries of `ssh_config.hosts`."""
    command = [sys.executable, "-m", __name__, str(count), f"{key.path}.pub"]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE) as process:
        try:
            ports = json.loads(process.stdout.readline())
            yield [{"hostname": "127.0.0.1", "port": port, "user": "lab", **key.fields()} for port in ports]
        finally:
            process.kill()


class Workload:
    def __init__(self):
        self.output = b""
        self.has_ended = False


class Host:
    """What outlives a connection."""

    def __init__(self):
        self.facts = {
            "cpus": 64,
            "arch": "x86",
            "memory_mib": 512 * 1024,
            "disk_mib": 2048 * 1024,
            "gpus": [],
            "gpu_driver": None,
            "boot_id": str(uuid4()),
            "addresses": [],
            "runs_containers": False,
            "health": "healthy",
            "problems": [],
        }
        self.fence = (0, 0)
        self.workloads = {}
        self._bundle_name = None

    async def serve(self, process):
        with suppress(asyncssh.Error, asyncio.IncompleteReadError, OSError):
            marker, _, bundle_name, size, *_ = shlex.split(process.command)[6:]
            if bundle_name != self._bundle_name:
                process.stdout.write(f"\n{marker} send\n".encode())
                await process.stdin.readexactly(int(size))
                self._bundle_name = bundle_name
            process.stdout.write(f"\n{marker} running\n".encode())
            await Agent(self, process).serve()
        process.exit(0)


class Agent:
    """One connection."""

    def __init__(self, host, process):
        self._host, self._process = host, process
        self._offsets = {}  # Of the output sent, for each workload whose ending is not.
        self._told = set()
        self._unacknowledged_bytes = 0
        self._timers = {}

    async def serve(self):
        self._send({"type": "hello", "epoch": self._host.fence[0], "host": self._host.facts})
        decoder = FrameDecoder()
        try:
            while data := await self._process.stdin.read(65536):
                for message, _ in decoder.feed(data):
                    if last_word := self._handle(message):
                        self._send({"type": last_word})
                        return
        finally:
            for timer in self._timers.values():
                timer.cancel()

    def _handle(self, message):
        """Return the type of the agent's last message, if this is the end."""
        if "epoch" in message:
            if (fence := (message["epoch"], message["generation"])) < self._host.fence:
                return "superseded"
            self._host.fence = fence
        match message["type"]:
            case "sync":
                self._sync(message["allocations"])
                if "samples" not in self._timers:
                    self._every(message["sample_seconds"], "samples", self._sample)
            case "ack":
                self._unacknowledged_bytes -= message["size"]
                for key in list(self._offsets):
                    self._report(key)
            case "ping":
                self._send({"type": "pong"})
            case "retire":
                self._host.workloads.clear()
                return "retired"
        return None

    def _sync(self, assignments):
        workloads = self._host.workloads
        for key in workloads.keys() - assignments.keys():
            del workloads[key]
            self._forget(key)
        for key, assignment in assignments.items():
            if key not in workloads and assignment["workload"]:
                workloads[key] = Workload()
            if key in workloads:
                workloads[key].has_ended |= assignment["desired"] != "run"
            if key not in self._told:
                self._told.add(key)
                self._follow(key, assignment)
            if key in self._offsets:
                self._report(key)

    def _follow(self, key, assignment):
        if key not in self._host.workloads:
            self._end(key, "lost" if assignment["desired"] == "run" else "stopped", started=False)
            return
        self._send({"type": "started", "id": key, "ports": {}})
        self._offsets[key] = assignment["output_offset"]
        self._every(LINE_SECONDS, key, lambda: self._print(key))

    def _print(self, key):
        if (workload := self._host.workloads.get(key)) and not workload.has_ended:
            workload.output += (
                f"loss {random.random():.6f}, {random.randrange(900, 1100)} samples/s\n".encode()
            )
            self._report(key)

    def _report(self, key):
        workload, offset = self._host.workloads[key], self._offsets[key]
        if data := workload.output[offset:][: OUTPUT_WINDOW_BYTES - self._unacknowledged_bytes]:
            message = {"type": "output", "id": key, "offset": offset, "size": len(data)}
            self._send(message, zlib.compress(data, 1))
            self._offsets[key] += len(data)
            self._unacknowledged_bytes += len(data)
        if workload.has_ended and self._offsets[key] == len(workload.output):
            self._end(key, "stopped", started=True)

    def _sample(self):
        samples = [
            {
                "id": key,
                "cpu_percent": random.randrange(100),
                "memory_bytes": random.randrange(2**30, 2**31),
                "working_set_bytes": random.randrange(2**30),
                "gpus": [],
            }
            for key, workload in self._host.workloads.items()
            if not workload.has_ended
        ]
        if samples:
            self._send({"type": "samples", "samples": samples})

    def _end(self, key, ending, *, started):
        self._forget(key)
        outcome = {"ending": ending, "started": started, "exit_status": None, "message": ""}
        self._send({"type": "ended", "id": key, **outcome})

    def _forget(self, key):
        self._offsets.pop(key, None)
        if timer := self._timers.pop(key, None):
            timer.cancel()

    def _every(self, seconds, name, action):
        """At a phase of its own: reports that came together would batch better than real ones do."""

        def fire():
            self._timers[name] = loop.call_later(seconds, fire)
            action()

        loop = asyncio.get_running_loop()
        self._timers[name] = loop.call_later(random.uniform(0, seconds), fire)

    def _send(self, message, payload=b""):
        with suppress(BrokenPipeError):  # The reader meets the same end.
            self._process.stdout.write(encode_frame(message, payload))


async def main():
    parser = argparse.ArgumentParser(description="Prints the hosts' ports as JSON, then serves.")
    parser.add_argument("count", type=int)
    parser.add_argument("authorized_keys")
    options = parser.parse_args()
    listeners = [
        await asyncssh.listen(
            "127.0.0.1",
            0,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            authorized_client_keys=options.authorized_keys,
            process_factory=Host().serve,
            encoding=None,
            gss_host=None,  # Its default looks this machine's name up.
        )
        for _ in range(options.count)
    ]
    print(json.dumps([listener.get_port() for listener in listeners]), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
