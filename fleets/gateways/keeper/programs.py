"""Running the machine's programs."""

import asyncio
import os
import shutil
from contextlib import suppress

MAX_CAUSE_LENGTH = 400


class Failure(Exception):
    """The message is for users."""


class ProgramFailed(Failure):
    def __init__(self, name: str, output: str) -> None:
        super().__init__(f"`{name}` failed: {' '.join(output.split())[-MAX_CAUSE_LENGTH:]}")
        self.output = output


def find(name: str) -> str | None:
    return shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin")


async def run(*command: str, given: str = "", seconds: float = 60) -> None:
    """Raises `ProgramFailed`."""
    name = " ".join(command[:3]) if command[0] == "sudo" else command[0]
    pipe = asyncio.subprocess.PIPE
    try:
        process = await asyncio.create_subprocess_exec(
            find(command[0]) or command[0],
            *command[1:],
            stdin=pipe,
            stdout=pipe,
            stderr=asyncio.subprocess.STDOUT,
        )
    except OSError as error:
        raise ProgramFailed(name, str(error)) from None
    try:
        output, _ = await asyncio.wait_for(process.communicate(given.encode()), seconds)
    except TimeoutError:
        raise ProgramFailed(name, f"It took more than {seconds:.0f} s.") from None
    finally:
        with suppress(OSError):
            process.kill()
    if process.returncode:
        raise ProgramFailed(name, output.decode(errors="replace") or f"status {process.returncode}")
