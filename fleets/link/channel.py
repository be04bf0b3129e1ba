import os
from typing import Protocol


class HostError(Exception):
    """A host cannot be reached, or its agent cannot run. The message is a sentence for users."""


class Channel(Protocol):
    """A stream to an agent, which lives on the wire's loop.

    Each call that waits may raise `HostError` or `OSError`.
    """

    @property
    def step(self) -> str:
        """What it is doing on its way to the agent's first word, as in "Connecting to gpu-1:22"."""

    @property
    def host_keys(self) -> dict[str, str]:
        """By which the host is to be recognised from now on."""

    async def open(self) -> None: ...

    async def receive(self) -> bytes:
        """Wait for some bytes. Raises when there will be no more."""

    async def send(self, data: bytes) -> None: ...

    def close(self) -> None:
        """At once, whatever its state. The agent exits; its workloads go on."""


def describe_os_error(error: OSError) -> str:
    """asyncio puts an address in place of the system's words."""
    if error.errno and error.errno > 0:
        return f"{os.strerror(error.errno)}."
    return f"{error.strerror or str(error) or 'Timed out'}."
