from typing import Protocol


class HostError(Exception):
    """A host cannot be reached, or its agent cannot run. The message is for users."""


class Channel(Protocol):
    """A stream to an agent. One thread reads, one writes, and any may close."""

    def receive(self) -> bytes:
        """Wait for some bytes. Raises `HostError` or `OSError` when there will be no more."""

    def send(self, data: bytes) -> None: ...

    def close(self) -> None:
        """Wake the reader and the writer, without blocking. The agent exits; its workloads go on."""
