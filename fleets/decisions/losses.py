"""What a host has lost, which only the server can tell: an agent lives no longer than its connection."""

from collections.abc import Iterator

_ACCEPT = "If that is meant, delete the instance and apply the fleet again."


def decide_losses(*, gpus: int, had_gpus: int, has_engine: bool, had_engine: bool) -> Iterator[str]:
    if gpus < had_gpus:
        yield f"It shows {gpus} of the {had_gpus} GPUs that it had. {_ACCEPT}"
    if had_engine and not has_engine:  # Its jobs would otherwise run outside containers.
        yield f"Its Docker engine does not answer. {_ACCEPT}"
