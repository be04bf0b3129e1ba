"""What a supervisor needs of a runtime."""

from __future__ import annotations

import fcntl
from contextlib import contextmanager, suppress
from select import POLLIN
from typing import Iterator, Protocol

from .control import Switchboard
from .folder import Outcome
from .polling import NEVER, deadline_in, wait
from .protocol import Ending
from .visits.guests import Venue

_LOCK_RETRY_SECONDS = 0.05


class StartFailed(Exception):
    """The message is for the user, and holds no value of `env`."""

    def __init__(self, message: str, ending: Ending = "failed_to_start") -> None:
        super().__init__(message)
        self.outcome = Outcome(ending, message=message)


class Job(Venue, Protocol):
    """A workload that has started."""

    is_alive: bool  # While any process is left.
    exit_status: int | None  # Of the main process.
    refresh_at: float

    def news_fds(self) -> list[int]:
        """Readable when `refresh` has something to find."""

    def refresh(self) -> None:
        """Call when there is news, and at `refresh_at`."""

    def output_fds(self) -> list[int]:
        """Readable when `read_output` has something to find."""

    def read_output(self) -> bytes: ...

    def terminate(self) -> None:
        """Ask every process to end."""

    def kill(self) -> None:
        """Repeat while the job is alive."""

    def finish(self) -> bytes:
        """Once the job is not alive, clear up after it and return the rest of its output."""

    def explain(self, outcome: Outcome) -> Outcome:
        """Add what only the runtime knows of how it ended."""


def wait_unless_told(switchboard: Switchboard, fd: int, deadline: float) -> bool:
    """For the waits before a job starts. Say whether `fd` is readable."""
    ready = wait(dict.fromkeys([fd, *switchboard.fds()], POLLIN), deadline)
    _give_up_if_told(switchboard, ready)
    return fd in ready


def pause_unless_told(switchboard: Switchboard, deadline: float = 0) -> None:
    """Returns early on any word from an agent. With no deadline, it is a quick look amid long work."""
    _give_up_if_told(switchboard, wait(dict.fromkeys(switchboard.fds(), POLLIN), deadline))


def lock_unless_told(switchboard: Switchboard, fd: int) -> None:
    """Wait for the file's lock, which lasts until `fd` is closed."""
    while True:
        with suppress(BlockingIOError):
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        pause_unless_told(switchboard, deadline_in(_LOCK_RETRY_SECONDS))


def await_clearance(switchboard: Switchboard) -> None:
    """The last step before a job starts."""
    while True:
        pause_unless_told(switchboard, NEVER if switchboard.is_held else 0)
        if not switchboard.is_held:
            return


def _give_up_if_told(switchboard: Switchboard, ready: dict[int, int]) -> None:
    if switchboard.receive(ready):  # Until the job starts, to stop and to kill are the same.
        raise StartFailed("", "stopped")


@contextmanager
def explaining(failure: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartFailed(f"{failure}: {error.strerror}.") from None
    except UnicodeError:  # Its own text would quote the value, which may be a secret.
        raise StartFailed(f"{failure}: some text is not valid Unicode.") from None
    except ValueError as error:
        raise StartFailed(f"{failure}: {error}.") from None


def quote(text: str) -> str:
    return repr(text[:300])  # Escapes NUL, which the server's database would refuse.
