"""A shell, a command or SFTP, passed on to the job's door."""

import asyncio
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import closing, suppress
from typing import Any

import asyncssh
from asyncssh.stream import SSHServerStreamSession

from dstackd.core.streams import BROKEN, PIECE_BYTES, WHOLE_BACKLOG, Reader, Writer, abort
from fleets.agent.protocol import FrameDecoder, ProtocolError, encode_frame
from fleets.agent.visits.guests import CannotVisit
from fleets.agent.visits.protocol import NO_SESSION, Request, Size, VisitMessage
from runs.shells import SFTP_COMMAND, SHELL

BROKEN_PIPE = 128 + signal.SIGPIPE

Visit = Callable[[Request], Awaitable[tuple[Reader, Writer]]]


class Session(SSHServerStreamSession[bytes]):
    _channel: asyncssh.SSHServerChannel[bytes]

    def __init__(self, visit: Visit, start: Callable[[Coroutine[Any, Any, None]], None]) -> None:
        super().__init__(None)
        self._visit = visit
        self._start = start
        self._is_read = True
        self._to_job: Writer | None = None
        self._early: list[VisitMessage] = []  # What came before the door opened.

    def connection_made(self, chan: Any) -> None:
        super().connection_made(chan)
        self._channel = chan
        # asyncssh finds a request's handler by name, and has none for this one.
        chan._process_eow_at_openssh_dot_com_request = self._note_end_of_writing

    def shell_requested(self) -> bool:
        return True

    def exec_requested(self, command: str) -> bool:
        return True

    def subsystem_requested(self, subsystem: str) -> bool:
        return subsystem == "sftp"

    def session_started(self) -> None:
        self._start(self._run())

    def terminal_size_changed(self, width: int, height: int, pixwidth: int, pixheight: int) -> None:
        self._tell({"type": "resize", "terminal": _size(width, height)})

    def signal_received(self, signal: str) -> None:
        self._tell({"type": "signal", "name": signal})

    def break_received(self, msec: int) -> bool:
        return False

    def _note_end_of_writing(self, packet: object) -> bool:
        """The client's output is closed, as in `ssh job yes | head`."""
        self._is_read = False
        return True

    def _tell(self, message: VisitMessage) -> None:
        if self._to_job is None:
            self._early.append(message)
        else:
            with suppress(*BROKEN):
                self._to_job.write(encode_frame(message))

    async def _run(self) -> None:
        with closing(self._channel), suppress(*BROKEN):
            try:
                status = await self._attend(*await self._visit(self._request()))
            except CannotVisit as error:
                newline = "\n" if self._channel.get_terminal_type() is None else "\r\n"
                self._channel.write_stderr(f"dstackd: {error}{newline}".encode(errors="replace"))
                status = NO_SESSION
            self._channel.exit(status)
            await self._channel.wait_closed()  # Until then, some output is still to be sent.

    def _request(self) -> Request:
        term = self._channel.get_terminal_type()
        command = SFTP_COMMAND if self._channel.get_subsystem() else self._channel.get_command()
        return {
            "type": "enter",
            "argv": [*SHELL, term or "", *([] if command is None else [command])],
            "terminal": None if term is None else _size(*self._channel.get_terminal_size()[:2]),
        }

    async def _attend(self, from_job: Reader, to_job: Writer) -> int:
        self._to_job = to_job
        for message in self._early:
            self._tell(message)
        upload = asyncio.create_task(self._pass_input(to_job))
        try:
            return await self._pass_output(from_job)
        except (*BROKEN, ProtocolError):
            raise CannotVisit("The job has ended, or its host is out of reach.") from None
        finally:
            upload.cancel()
            abort(to_job)

    async def _pass_input(self, to_job: Writer) -> None:
        stdin = asyncssh.SSHReader[bytes](self, self._channel)
        with suppress(*BROKEN):
            while data := await stdin.read(WHOLE_BACKLOG):
                for start in range(0, len(data), PIECE_BYTES):
                    to_job.write(encode_frame({"type": "stdin"}, data[start : start + PIECE_BYTES]))
                await to_job.drain()
            to_job.write(encode_frame({"type": "stdin"}))
        await self._channel.wait_closed()
        abort(to_job)  # One channel of many can go by itself.

    async def _pass_output(self, from_job: Reader) -> int:
        decoder, output = FrameDecoder(2 * PIECE_BYTES), asyncssh.SSHWriter[bytes](self, self._channel)
        while (data := await from_job.read(WHOLE_BACKLOG)) and not self._channel.is_closing():
            for message, payload in decoder.feed(data):
                if message["type"] == "stdout":
                    if not self._is_read:
                        return BROKEN_PIPE
                    self._channel.write(payload)
                elif message["type"] == "stderr":
                    self._channel.write_stderr(payload)
                elif message["type"] == "exited" and isinstance(status := message.get("status"), int):
                    return status
            await output.drain()
        raise EOFError


def _size(width: int, height: int) -> Size:
    return {"rows": height, "columns": width}
