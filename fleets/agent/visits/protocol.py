"""What is said at a job's door, in the link's frames.

A visit is one connection. It begins with a request and its answer. After a `Connect`, the rest is the port's
own bytes. After an `Enter`, it is more frames. Supervisors outlive upgrades: these must keep their meaning.
"""

from __future__ import annotations

from typing import Literal, TypedDict, Union

PIECE_BYTES = 256 * 1024  # Of a stream, in one frame or one write.
NO_SESSION = 255  # The status of a session that has none of its own, as when ssh itself fails.


class Size(TypedDict):
    rows: int
    columns: int


class Enter(TypedDict):
    """Run a program beside the job: as its user, with its environment, in its working folder."""

    type: Literal["enter"]
    argv: list[str]
    terminal: Size | None


class Connect(TypedDict):
    """To a port of the job's `localhost`."""

    type: Literal["connect"]
    port: int


class Opened(TypedDict):
    type: Literal["opened"]


class Refused(TypedDict):
    type: Literal["refused"]
    message: str


class Data(TypedDict):
    """The payload is the data. Empty `stdin` is the end of the input."""

    type: Literal["stdin", "stdout", "stderr"]


class Resize(TypedDict):
    type: Literal["resize"]
    terminal: Size


class Signal(TypedDict):
    type: Literal["signal"]
    name: str  # Without `SIG`.


class Pulse(TypedDict):
    """Says nothing. Only by writing does a program that takes no input learn that its visitor is gone."""

    type: Literal["pulse"]


class Exited(TypedDict):
    type: Literal["exited"]
    status: int


Request = Union[Enter, Connect]
VisitMessage = Union[Request, Opened, Refused, Data, Resize, Signal, Pulse, Exited]
