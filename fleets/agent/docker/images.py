"""Getting an image onto the host."""

from __future__ import annotations

import base64
import json
from contextlib import closing
from typing import Any, Callable, NamedTuple

from ..polling import deadline_in, is_due
from ..protocol import RegistryLogin
from .engine import Engine, EngineAway, EngineError, EngineRefused, Reply
from .reference import Reference


class Image(NamedTuple):
    """What it gives a container that does not say otherwise."""

    env: dict[str, str]
    user: str
    working_dir: str


def obtain_image(
    engine: Engine, reference: Reference, login: RegistryLogin | None, on_pull: Callable[[], None]
) -> Image:
    """Pull it if need be. A pull is given up after `engine.seconds` without progress."""
    present = _inspect(engine, reference)
    if present and not reference.may_have_moved:
        return present
    on_pull()
    try:
        _pull(engine, reference, login)
    except EngineError:
        if present:  # It may have been built here, or its registry may be down.
            return present
        raise
    if pulled := _inspect(engine, reference):
        return pulled
    raise EngineAway("the Docker engine broke off the pull without a reason")


def _inspect(engine: Engine, reference: Reference) -> Image | None:
    try:
        config = engine.call("GET", f"/images/{reference}/json").get("Config") or {}
    except EngineRefused as error:
        if error.status == 404:
            return None
        raise
    env = {name: value for name, _, value in (entry.partition("=") for entry in config.get("Env") or ())}
    return Image(env, config.get("User") or "", config.get("WorkingDir") or "/")


def _pull(engine: Engine, reference: Reference, login: RegistryLogin | None) -> None:
    headers = {}
    if login:
        credentials = json.dumps({**login, "serveraddress": reference.registry})
        headers["X-Registry-Auth"] = base64.urlsafe_b64encode(credentials.encode()).decode()
    query = {"fromImage": reference.repository, "tag": reference.version}
    with closing(engine.open("POST", "/images/create", query, headers=headers)) as reply:
        _follow(reply, engine.seconds)


def _follow(reply: Reply, stall_seconds: float) -> None:
    """Read to the end. A pull that fails after its first message still has the status 200."""
    latest: dict[str | None, Any] = {}
    unfinished = b""
    stalled_at = deadline_in(stall_seconds)
    while piece := reply.read(stalled_at):
        *lines, unfinished = (unfinished + piece).split(b"\n")
        for message in map(_decode, filter(bytes.strip, lines)):
            if failure := message.get("errorDetail", {}).get("message") or message.get("error"):
                raise EngineRefused(500, failure)
            # With containerd's store, a layer that is stuck goes on repeating its last message.
            if latest.get(message.get("id")) != message:
                latest[message.get("id")] = message
                stalled_at = deadline_in(stall_seconds)
        if is_due(stalled_at):
            raise EngineAway("the download has stalled")


def _decode(line: bytes) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise EngineAway("the Docker engine's account of the pull is not JSON") from None
