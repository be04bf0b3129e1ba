"""A shell script that the engine runs in a container, beside the job."""

from __future__ import annotations

import struct
import time
from contextlib import closing
from typing import Any, Callable, Literal, Sequence

from ..polling import deadline_in, is_due
from ..visits.guests import Piece
from ..visits.protocol import PIECE_BYTES, Size
from .engine import Engine, EngineAway, EngineError

SAY = "echo dstackd-says"  # How a script begins a line for `Exec.hear`.

_SAID = b"dstackd-says "
_FRAME_HEAD = struct.Struct(">BxxxI")  # Which stream, and how many bytes.
_STDERR = 2
_STATE_SECONDS = 2
_LOOK_SECONDS = 0.01
# Docker cannot be told to have none, and holds the first key back until it sees the next. Its own choice
# begins with Ctrl-P, which every shell uses.
_DETACH_KEYS = "ctrl-^,ctrl-@,ctrl-],ctrl-_,ctrl-@,ctrl-],ctrl-_,ctrl-@"


class ScriptEnded(EngineError):
    """It did not come as far as saying anything, and perhaps never began."""


class NoShell(ScriptEnded):
    pass


class Exec:
    """Has the job's environment and, unless `settings` differ, its user and working folder."""

    def __init__(
        self,
        engine: Engine,
        path: str,
        script: str,
        arguments: Sequence[str] = (),
        *,
        has_terminal: bool = False,
        **settings: str,
    ) -> None:
        self._engine = engine
        self._has_terminal = has_terminal
        self._early: list[Piece] = []  # What came with a line that was heard.
        self._kind: Literal["stdout", "stderr"] = "stdout"
        self._left_bytes = 0  # Of the current frame.
        body = {
            "Cmd": ["/bin/sh", "-c", script, "sh", *arguments],
            "Tty": has_terminal,
            "DetachKeys": _DETACH_KEYS,
            **dict.fromkeys(["AttachStdin", "AttachStdout", "AttachStderr"], True),
            **settings,
        }
        self._path = f"/exec/{engine.call('POST', f'{path}/exec', body=body)['Id']}"
        self._stream = engine.open("POST", f"{self._path}/start", body={"Detach": False, "Tty": has_terminal})
        self._stream.wait_on_writes()

    def hear(self) -> str:
        """Return what the script says next, and drop its standard output up to there."""
        deadline = deadline_in(self._engine.seconds)
        text = b""
        errors: list[Piece] = []
        while b"\n" not in text.partition(_SAID)[2]:
            piece = self.read(deadline)
            if piece is None:
                raise _explain_silence(text + b"".join(data for _, data in errors))
            if piece[0] == "stdout":
                text += piece[1]
            else:
                errors.append(piece)
        line, _, rest = text.partition(_SAID)[2].partition(b"\n")
        self._early += [*errors, ("stdout", rest)] if rest else errors
        return line.decode(errors="replace").strip()

    def read(self, deadline: float) -> Piece | None:
        """Return the next piece of output, or None at the end."""
        if self._early:
            return self._early.pop(0)
        if self._has_terminal:
            data = self._stream.read(deadline, size=PIECE_BYTES)
        else:
            data = self._read_framed(deadline)
        return (self._kind, data) if data else None

    def write(self, data: bytes) -> None:
        self._stream.write(data)

    def close_input(self) -> None:
        if not self._has_terminal:  # With one, Docker would end the output instead.
            self._stream.end_writes()

    def resize(self, size: Size) -> None:
        if self._has_terminal:
            self._engine.command("POST", f"{self._path}/resize", {"h": size["rows"], "w": size["columns"]})

    def host_pid(self) -> int:
        return int(self._await_state(lambda state: state["Pid"] or not state["Running"])["Pid"])

    def exit_status(self) -> int:
        """Call once the output has ended."""
        return int(self._await_state(lambda state: state["ExitCode"] is not None)["ExitCode"])

    def close(self) -> None:
        """The script runs on."""
        self._stream.close()

    def _read_framed(self, deadline: float) -> bytes:
        while not self._left_bytes:
            head = b""
            while len(head) < _FRAME_HEAD.size:
                if not (more := self._stream.read(deadline, size=_FRAME_HEAD.size - len(head))):
                    return b""
                head += more
            number, self._left_bytes = _FRAME_HEAD.unpack(head)
            self._kind = "stderr" if number == _STDERR else "stdout"
        data = self._stream.read(deadline, size=min(self._left_bytes, PIECE_BYTES))
        self._left_bytes -= len(data)
        return data

    def _await_state(self, is_ready: Callable[[Any], object]) -> Any:
        """The engine's records can lag behind the stream."""
        deadline = deadline_in(_STATE_SECONDS)
        while not is_ready(state := self._engine.call("GET", f"{self._path}/json")):
            if is_due(deadline):
                raise EngineAway("the Docker engine has lost track of the program")
            time.sleep(_LOOK_SECONDS)
        return state


def run_as_root(engine: Engine, path: str, command: str) -> None:
    """Root also reaches what the job runs under sudo. Raises `ScriptEnded` unless the command succeeds."""
    with closing(Exec(engine, path, f"{command} && {SAY} done", User="0", WorkingDir="/")) as script:
        script.hear()


def _explain_silence(output: bytes) -> ScriptEnded:
    """The engine answers a start with 200, and only then prints why it failed."""
    words = " ".join(output.decode(errors="replace").split())[:500].rstrip(".")
    if "/bin/sh" in words and ("no such file" in words.lower() or "not found" in words):
        return NoShell("its image has no /bin/sh")
    return ScriptEnded(words or "its shell ended at once")
