from typing import Protocol


class HostError(Exception):
    """A host cannot be reached, or its agent cannot run. The message is a sentence for users."""


class Channel(Protocol):
    """A stream to an agent. One thread opens, reads and closes it, and another writes.

    Each call that waits may raise `HostError` or `OSError`.
    """

    @property
    def step(self) -> str:
        """What it is doing on its way to the agent's first word, as in "Connecting to gpu-1:22"."""

    @property
    def host_keys(self) -> dict[str, str]:
        """By which the host is to be recognised from now on."""

    def open(self) -> None: ...

    def receive(self) -> bytes:
        """Wait for some bytes. Raises when there will be no more."""

    def send(self, data: bytes) -> None: ...

    def abort(self) -> None:
        """From any thread, without blocking, make every call fail. The agent exits; its workloads go on."""

    def close(self) -> None: ...
