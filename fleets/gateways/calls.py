"""The server's side of the talk with a keeper. A worker keeps its connection from one pass to the next."""

import json
import threading
import time
from contextlib import suppress
from typing import cast
from uuid import UUID

from fleets.gateways.keeper.protocol import MAX_LINE_BYTES, Plan, Report
from fleets.link.channel import Channel, HostError
from fleets.models import Instance

FIRST_CALL_SECONDS = 45
CALL_SECONDS = 10
KEPT_SECONDS = 60

_guard = threading.Lock()
_idle: dict[UUID, tuple[Channel, float]] = {}


def call_keeper(gateway_id: UUID, instance: Instance, plan: Plan) -> Report:
    """Install and start it if need be. Raises `HostError`."""
    if (kept := _take(instance.id)) is not None:
        with suppress(HostError):  # It may have ended meanwhile.
            return _call(kept, instance.id, plan, is_open=True)
    from fleets.ssh.channel import SshChannel  # A server without SSH hosts never loads paramiko.

    channel = SshChannel(
        gateway_id,
        instance.route,
        instance.host_keys,
        errand=["serve"],
        is_booting=False,
        package="fleets.gateways.keeper",
    )
    return _call(channel, instance.id, plan, is_open=False)


def _call(channel: Channel, instance_id: UUID, plan: Plan, *, is_open: bool) -> Report:
    timer = threading.Timer(CALL_SECONDS if is_open else FIRST_CALL_SECONDS, channel.abort)
    timer.daemon = True
    timer.start()
    try:
        if not is_open:
            channel.open()
        channel.send(json.dumps(plan).encode() + b"\n")
        line = b""
        while not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES:
            line += channel.receive()
        report = cast(Report, json.loads(line))
    except (HostError, OSError, ValueError) as error:
        channel.close()
        raise HostError(f"The server cannot talk to its machine. {error}") from None
    finally:
        timer.cancel()
    with _guard:
        rival = _idle.get(instance_id)
        _idle[instance_id] = (channel, time.monotonic())
    if rival is not None:
        rival[0].close()
    return report


def _take(instance_id: UUID) -> Channel | None:
    with _guard:
        own = _idle.pop(instance_id, None)
        old = [known for known, (_, since) in _idle.items() if since < time.monotonic() - KEPT_SECONDS]
        unused = [_idle.pop(known)[0] for known in old]
    for channel in unused:
        channel.close()
    return own[0] if own else None
