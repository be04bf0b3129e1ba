"""What the link and the agent say to each other.

A frame is two big-endian 32-bit lengths, a JSON message, and a binary payload that may be empty.
"""

from __future__ import annotations

import json
import struct
from typing import Any, Literal, TypedDict, Union

from .visits.protocol import VisitMessage

MAX_FRAME_BYTES = 32 * 1024 * 1024
MAX_SYNC_BYTES = 2**31  # A sync may bring a large workload for each of many blocks.
MAX_CHUNK_BYTES = 256 * 1024  # Of output in one frame, before compression.
OUTPUT_WINDOW_BYTES = 2 * 1024 * 1024  # Of output sent and not yet acknowledged, over all workloads.
PIECE_BYTES = 256 * 1024  # Of a blob in one frame. Blobs are stored in pieces of this size too.
PIECE_WINDOW = 4  # Pieces asked for and not yet received, over all workloads.

_LENGTHS = struct.Struct(">II")

Desired = Literal["hold", "run", "stop", "kill"]  # To hold is to get ready, but not to start.
Ending = Literal[
    "exited",  # By itself, with an exit status.
    "stopped",  # As desired, perhaps before it began.
    "timed_out",  # Past `max_seconds`.
    "over_log_quota",
    "failed_to_start",
    "no_container",  # The image could not be pulled, or the engine refused the container.
    "ports_taken",
    "volume_error",
    "lost",  # Its supervisor or its folder vanished, as in a reboot.
]


class RegistryLogin(TypedDict):
    username: str
    password: str


class Mount(TypedDict):
    source: str  # On the host. It is created if missing.
    target: str


class _WithVolumes(TypedDict, total=False):
    volumes: list[Mount]  # The source of each is a volume's id.


class Container(_WithVolumes):
    image: str
    login: RegistryLogin | None
    user: str | None  # None: the image's own.
    privileged: bool
    memory_bytes: int | None  # None: all of the host's.
    shm_bytes: int | None
    mounts: list[Mount]
    network: Literal["host", "bridge"]
    ports: list[int]  # On a bridge, each is published on a free port of the host's loopback address.


class Node(TypedDict):
    address: str
    user: str  # Whose account the agent runs in there.


class Peers(TypedDict):
    """SSH between the nodes of a task. One key pair is every node's host key, and every client's."""

    address: str  # This node's own.
    port: int
    nodes: list[Node]
    private_key: str
    public_key: str
    shell: list[str]  # Runs a session. It takes the terminal's type or "", then the command if there is one.
    sftp_command: str


class Blob(TypedDict):
    """Bytes that the agent fetches from the server."""

    hash: str  # SHA-256, in hex.
    size: int


class Clone(TypedDict):
    url: str  # It holds no secret.
    token: str | None
    private_key: str | None
    branch: str | None  # None: the default one.
    commit: str | None  # None: the branch's latest.
    single_branch: bool
    user_name: str | None
    user_email: str | None


class Repo(TypedDict):
    path: str  # Absolute, or from `~`, or from the working folder.
    if_exists: Literal["error", "skip"]
    clone: Clone | None
    upload: Blob | None  # A diff to apply to the clone. Without a clone, a tar archive of the content.


class Archive(TypedDict):
    path: str  # As for a repo. The archive's one file or folder takes this name.
    upload: Blob


class Code(TypedDict):
    """Put in place before the job starts: the repo, then each archive."""

    repo: Repo | None
    archives: list[Archive]


class Device(TypedDict):
    paths: list[str]  # Shell patterns for where it may show up, likeliest first.
    wait_seconds: float
    is_new: bool  # The server has made the disk, and no job has run with it.


class InImage(TypedDict):
    user: str | None  # None: root.


class _WithExtras(TypedDict, total=False):
    devices: dict[str, Device]  # By the id of each volume. The link adds them.
    in_image: InImage  # The host is a rented container, made from the job's image.


class Workload(_WithExtras):
    container: Container | None  # None: the process runtime.
    argv: list[str]  # Empty: the image's own entrypoint and command.
    env: dict[str, str]  # Values are `string.Template`s: `${NAME}` is a variable and `$$` a dollar sign.
    working_dir: str | None  # None: the workload's own folder, or the image's working folder.
    files: dict[str, str]  # Variable name to text: the text is put in a file, and its path in the variable.
    code: Code | None
    peers: Peers | None
    cpus: list[int] | None  # Positions among the host's usable CPUs. None: all.
    gpus: list[int]  # Positions in `HostFacts.gpus`.
    gpu_vendor: str | None  # Of the host's GPUs, whether or not the workload has any.
    max_seconds: int | None  # From the start of the commands, so not counting a pull.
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
    compute_capability: tuple[int, int] | None


class HostFacts(TypedDict):
    cpus: int
    arch: Literal["x86", "arm"] | None
    memory_mib: int
    disk_mib: int
    gpus: list[GpuFacts]
    gpu_driver: str | None
    boot_id: str
    addresses: list[str]  # Its IP addresses, the one of the default route first, without loopback.
    user: str  # The account that the agent runs in.
    runs_containers: bool
    health: Literal["healthy", "warning", "failure"]
    problems: list[str]  # Why it is not healthy, in words.


class Sync(TypedDict):
    """Every allocation that should exist. The agent removes any other."""

    type: Literal["sync"]
    epoch: int
    generation: int
    sample_seconds: float  # Between two `Samples`. The host is checked at every sixth.
    allocations: dict[str, Assignment]


class Ack(TypedDict):
    """This many more bytes of output have been dealt with, which reopens the window."""

    type: Literal["ack"]
    size: int


class Piece(TypedDict):
    """Answers the oldest open `Fetch`. The payload is empty if the server has no such piece for this host."""

    type: Literal["piece"]


class Ping(TypedDict):
    type: Literal["ping"]


class Retire(TypedDict):
    """The host leaves its fleet. Fenced like a sync: the agent removes every workload, then its folder."""

    type: Literal["retire"]
    epoch: int
    generation: int


class Hello(TypedDict):
    """The agent's first message."""

    type: Literal["hello"]
    epoch: int  # The highest that this host has obeyed.
    host: HostFacts


class Changed(TypedDict):
    """The host's GPUs, health or container engine are no longer as last told."""

    type: Literal["changed"]
    host: HostFacts


class Pulling(TypedDict):
    """Its image or its code is being fetched."""

    type: Literal["pulling"]
    id: str


class Fetch(TypedDict):
    type: Literal["fetch"]
    hash: str
    offset: int  # A multiple of `PIECE_BYTES`.


class Started(TypedDict):
    type: Literal["started"]
    id: str
    ports: dict[str, int]  # The host's port for each published one.
    door: str  # The socket on the host that takes visits.


class GpuUsage(TypedDict):
    busy_percent: int | None  # None: the tool does not say.
    memory_bytes: int | None


class Sample(TypedDict):
    id: str
    cpu_percent: int  # Of one CPU, since the sample before.
    memory_bytes: int
    working_set_bytes: int  # Without the cache that the kernel would give up.
    gpus: list[GpuUsage]  # One for each of the workload's own.


class Samples(TypedDict):
    """What the running workloads use. Not sent while there are none."""

    type: Literal["samples"]
    samples: list[Sample]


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


class Retired(TypedDict):
    """The agent's last message: nothing of it is left on the host."""

    type: Literal["retired"]


ToAgent = Union[Sync, Ack, Piece, Ping, Retire]
FromAgent = Union[Hello, Changed, Pulling, Fetch, Started, Output, Ended, Samples, Pong, Superseded, Retired]


class ProtocolError(Exception):
    """The other side sent something that is not a frame."""


def encode_frame(message: ToAgent | FromAgent | VisitMessage, payload: bytes = b"") -> bytes:
    head = json.dumps(message, separators=(",", ":")).encode()
    return _LENGTHS.pack(len(head), len(payload)) + head + payload


class FrameDecoder:
    """Turns a stream, fed in pieces of any size, into messages and their payloads."""

    def __init__(self, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        self._max_frame_bytes = max_frame_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[Any, bytes]]:
        self._buffer += data
        frames = []
        while len(self._buffer) >= _LENGTHS.size:
            head_size, payload_size = _LENGTHS.unpack_from(self._buffer)
            if head_size + payload_size > self._max_frame_bytes:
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
