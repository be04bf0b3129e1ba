"""The server's side of the talk with a keeper. A worker keeps its connection from one pass to the next."""

import asyncio
import json
import time
from contextlib import suppress
from typing import cast
from uuid import UUID

from fleets.gateways.keeper.protocol import MAX_LINE_BYTES, Plan, Report
from fleets.link import wire
from fleets.link.channel import Channel, HostError, describe_os_error
from fleets.models import Instance

FIRST_CALL_SECONDS = 45
CALL_SECONDS = 10
KEPT_SECONDS = 60

_idle: dict[UUID, tuple[Channel, float]] = {}  # Only the wire's loop touches it.


def call_keeper(gateway_id: UUID, instance: Instance, plan: Plan) -> Report:
    """Install and start it if need be. Raises `HostError`."""
    with suppress(HostError):  # It may have ended meanwhile.
        if (report := wire.start(_call_by_kept(instance.id, plan)).result()) is not None:
            return report
    return wire.start(_call(_new_channel(gateway_id, instance), instance.id, plan, is_open=False)).result()


def _new_channel(gateway_id: UUID, instance: Instance) -> Channel:
    from fleets.ssh.channel import SshChannel  # It loads asyncssh, which takes long.

    return SshChannel(
        gateway_id,
        instance.route,
        instance.host_keys,
        errand=["serve"],
        is_booting=False,
        package="fleets.gateways.keeper",
    )


async def _call_by_kept(instance_id: UUID, plan: Plan) -> Report | None:
    kept = _take(instance_id)
    return None if kept is None else await _call(kept, instance_id, plan, is_open=True)


async def _call(channel: Channel, instance_id: UUID, plan: Plan, *, is_open: bool) -> Report:
    try:
        async with asyncio.timeout(CALL_SECONDS if is_open else FIRST_CALL_SECONDS):
            if not is_open:
                await channel.open()
            await channel.send(json.dumps(plan).encode() + b"\n")
            line = b""
            while not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES:
                line += await channel.receive()
        report = cast(Report, json.loads(line))
    except (HostError, OSError, ValueError) as error:
        channel.close()
        cause = describe_os_error(error) if isinstance(error, OSError) else error
        raise HostError(f"The server cannot talk to its machine. {cause}") from None
    if rival := _idle.get(instance_id):
        rival[0].close()
    _idle[instance_id] = (channel, time.monotonic())
    return report


def _take(instance_id: UUID) -> Channel | None:
    own = _idle.pop(instance_id, None)
    for known in [it for it, (_, since) in _idle.items() if since < time.monotonic() - KEPT_SECONDS]:
        _idle.pop(known)[0].close()
    return own[0] if own else None
