"""What the link and the agent say to each other.

A frame is two big-endian 32-bit lengths, a JSON message, and a binary payload that may be empty.
"""

from __future__ import annotations

import json
import struct
from typing import Any, Literal, TypedDict, Union

MAX_FRAME_BYTES = 32 * 1024 * 1024
MAX_CHUNK_BYTES = 256 * 1024  # Of output in one frame, before compression.
OUTPUT_WINDOW_BYTES = 2 * 1024 * 1024  # Of output sent and not yet acknowledged, over all workloads.

_LENGTHS = struct.Struct(">II")

Desired = Literal["run", "stop", "kill"]
Ending = Literal[
    "exited",  # By itself, with an exit status.
    "stopped",  # As desired, perhaps before it began.
    "timed_out",  # Past `max_seconds`.
    "over_log_quota",
    "failed_to_start",
    "lost",  # Its supervisor or its folder vanished, as in a reboot.
]


class Workload(TypedDict):
    argv: list[str]
    env: dict[str, str]  # Values are `string.Template`s: `${NAME}` is a variable and `$$` a dollar sign.
    working_dir: str | None  # None: the workload's own folder.
    files: dict[str, str]  # Variable name to text: the text is put in a file, and its path in the variable.
    cpus: list[int] | None  # Positions among the host's usable CPUs. None: all.
    gpus: list[int]  # Positions in `HostFacts.gpus`.
    max_seconds: int | None
    stop_seconds: int | None  # From the stop signal to the kill. None: no limit.
    log_bytes_per_hour: int | None


class Assignment(TypedDict):
    desired: Desired
    workload: Workload | None  # None once the server knows that the host has it.
    output_offset: int  # How much output the server has stored.


class GpuFacts(TypedDict):
    vendor: str
    name: str
    memory_mib: int


class HostFacts(TypedDict):
    cpus: int
    arch: Literal["x86", "arm"] | None
    memory_mib: int
    disk_mib: int
    gpus: list[GpuFacts]


class Sync(TypedDict):
    """Every allocation that should exist. The agent removes any other."""

    type: Literal["sync"]
    epoch: int
    generation: int
    allocations: dict[str, Assignment]


class Ack(TypedDict):
    """This many more bytes of output have been dealt with, which reopens the window."""

    type: Literal["ack"]
    size: int


class Ping(TypedDict):
    type: Literal["ping"]


class Hello(TypedDict):
    """The agent's first message."""

    type: Literal["hello"]
    epoch: int  # The highest that this host has obeyed.
    host: HostFacts


class Started(TypedDict):
    type: Literal["started"]
    id: str


class Output(TypedDict):
    """The payload is the output itself, compressed with zlib."""

    type: Literal["output"]
    id: str
    offset: int
    size: int


class Ended(TypedDict):
    """Sent after the last byte of output, once no process of the workload is left."""

    type: Literal["ended"]
    id: str
    ending: Ending
    started: bool
    exit_status: int | None
    message: str


class Pong(TypedDict):
    type: Literal["pong"]


class Superseded(TypedDict):
    """The agent's last message: the host has obeyed a later epoch or generation."""

    type: Literal["superseded"]


ToAgent = Union[Sync, Ack, Ping]
FromAgent = Union[Hello, Started, Output, Ended, Pong, Superseded]


class ProtocolError(Exception):
    """The other side sent something that is not a frame."""


def encode_frame(message: ToAgent | FromAgent, payload: bytes = b"") -> bytes:
    head = json.dumps(message, separators=(",", ":")).encode()
    return _LENGTHS.pack(len(head), len(payload)) + head + payload


class FrameDecoder:
    """Turns a stream, fed in pieces of any size, into messages and their payloads."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[Any, bytes]]:
        self._buffer += data
        frames = []
        while len(self._buffer) >= _LENGTHS.size:
            head_size, payload_size = _LENGTHS.unpack_from(self._buffer)
            if head_size + payload_size > MAX_FRAME_BYTES:
                raise ProtocolError(f"expected a frame, got {bytes(self._buffer[:60])!r}")
            head_end = _LENGTHS.size + head_size
            end = head_end + payload_size
            if len(self._buffer) < end:
                break
            message = _decode_message(self._buffer[_LENGTHS.size : head_end])
            frames.append((message, bytes(self._buffer[head_end:end])))
            del self._buffer[:end]
        return frames


def _decode_message(head: bytearray) -> Any:
    try:
        message = json.loads(head)
    except (ValueError, RecursionError) as error:
        raise ProtocolError(f"a frame is not JSON: {error}") from None
    if not isinstance(message, dict) or "type" not in message:
        raise ProtocolError("a frame has no type")
    return message
