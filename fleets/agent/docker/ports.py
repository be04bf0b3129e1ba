"""Reaching the `localhost` of a container that has a network of its own.

A published port would not do: IDE servers and notebooks listen on 127.0.0.1, at ports that nobody declared.
"""

from __future__ import annotations

import re
import time
from contextlib import suppress
from typing import Iterator

from ..polling import deadline_in
from ..visits.guests import LINGER_SECONDS, CannotVisit, LoopbackStream, NothingListens, Piece, Stream
from .engine import Engine, EngineError
from .execs import Exec, NoShell
from .guest import Group
from .intake import Intake
from .relay_script import relay_script

_ENDED = re.compile(rb"^ended (\d+)\n", re.MULTILINE)
_NOTE_BYTES = 1024
_EXIT_SECONDS = 0.2


def connect_inside(engine: Engine, path: str, port: int, host_port: int | None) -> Stream:
    """`host_port` is where it is published, if it is."""
    try:
        script = Exec(engine, path, relay_script(port), WorkingDir="/")
        word = script.hear()
        if word == "closed":
            raise NothingListens(port)
        if word != "helpless":
            return _Relay(script, Group(engine, path, word))
        cause = "its image has none of python3, perl, socat, bash and nc. Add one, or list it in `ports`"
    except NoShell as error:
        cause = f"{error}. List it in `ports`"
    except EngineError as error:
        cause = str(error)
    if host_port is None:
        raise CannotVisit(f"Cannot reach port {port} in the job's container: {cause}.")
    with suppress(NothingListens):
        return LoopbackStream(host_port)
    raise NothingListens(port)


class _Relay:
    def __init__(self, script: Exec, group: Group) -> None:
        self._script = script
        self._group = group
        self._intake = Intake(script)
        self._delivered_at = 0.0  # By then, the last input is taken to have left the engine.

    def write(self, data: bytes) -> None:
        self._script.write(data)
        self._delivered_at = deadline_in(LINGER_SECONDS)

    def close_input(self) -> None:
        self._script.close_input()

    def output(self) -> Iterator[Piece]:
        notes, count = b"", 0
        for kind, data in self._intake:
            if kind == "stdout":
                count += len(data)
                yield kind, data
            else:
                notes = (notes + data)[-_NOTE_BYTES:]
            if (ended := _ENDED.search(notes)) and count >= int(ended[1]):  # It can overtake the output.
                return

    def hang_up(self) -> None:
        # A relay that has delivered all its input ends by itself, as a rule, which also saves an exec.
        with suppress(OSError):
            self._script.close_input()
        if not self._intake.discard(seconds=max(self._delivered_at - time.monotonic(), _EXIT_SECONDS)):
            self._group.hang_up()
