"""A web process's own SSH connections to hosts, so that users' traffic never delays the link."""

import asyncio
from collections.abc import Awaitable, Callable, Container
from contextlib import AsyncExitStack
from typing import TypeVar
from uuid import UUID

import asyncssh
from django.conf import settings

from dstackd.core.async_database import in_database
from fleets.models import Instance
from fleets.ssh.connection import SshConnection, opening_channel
from fleets.ssh.hosts import Route

SIGN_IN_SECONDS = 15

Connection = asyncssh.SSHClientConnection
Opened = TypeVar("Opened")


class HostConnections:
    """One for each instance, made when it is first needed."""

    def __init__(self) -> None:
        self._dials: dict[UUID, asyncio.Future[Connection]] = {}
        self._holders: dict[UUID, asyncio.Task[None]] = {}
        self._learnt: dict[UUID, Instance] = {}

    def learn(self, instance: Instance) -> None:
        """Reach it without the database from now on."""
        self._learnt[instance.id] = instance

    async def open(self, instance_id: UUID, opener: Callable[[Connection], Awaitable[Opened]]) -> Opened:
        """Open a channel. Raises `OSError` or `asyncssh.Error`."""
        connection = await self._to(instance_id)
        try:
            with opening_channel():
                return await opener(connection)
        except asyncssh.ChannelOpenError:
            await asyncio.sleep(0)  # A connection that has just been lost says so one turn later.
            if not connection.is_closed():
                raise
        connection = await self._to(instance_id)  # It had died unnoticed, as in an outage.
        with opening_channel():
            return await opener(connection)

    def close_all_but(self, instance_ids: Container[UUID]) -> None:
        self._learnt = {known: instance for known, instance in self._learnt.items() if known in instance_ids}
        for instance_id, holder in self._holders.items():
            if instance_id not in instance_ids and self._dials[instance_id].done():
                holder.cancel()

    async def _to(self, instance_id: UUID) -> Connection:
        dial = self._dials.get(instance_id)
        if dial is not None and dial.done() and not dial.exception() and dial.result().is_closed():
            await asyncio.wait([self._holders[instance_id]])  # It is about to make way for a new one.
        if instance_id not in self._dials:
            self._dials[instance_id] = asyncio.get_running_loop().create_future()
            self._holders[instance_id] = asyncio.create_task(self._hold(instance_id))
        return await asyncio.shield(self._dials[instance_id])

    async def _hold(self, instance_id: UUID) -> None:
        dial = self._dials[instance_id]
        async with AsyncExitStack() as stack:
            try:
                instance = self._learnt.get(instance_id) or await in_database(
                    Instance.objects.get, id=instance_id
                )
                dial.set_result(await _connect_by_any_route(stack, instance))
                await dial.result().wait_closed()
            except Exception as error:  # noqa: BLE001  # It goes to those who wait.
                dial.set_exception(error)
                dial.exception()  # They may all have left.
            finally:
                del self._dials[instance_id], self._holders[instance_id]


async def _connect_by_any_route(stack: AsyncExitStack, instance: Instance) -> Connection:
    if not instance.encrypted_route:
        raise ConnectionError("it is being terminated")
    try:
        return await _connect(stack, instance.route, instance.host_keys)
    except asyncssh.PermissionDenied:
        if (fallback := instance.fallback_route) is None:
            raise
        return await _connect(stack, fallback, instance.host_keys)


async def _connect(stack: AsyncExitStack, route: Route, pins: dict[str, str]) -> Connection:
    if "host" not in pins:
        raise ConnectionError("it has not been reached yet")
    if route.jump and "jump" not in pins:
        raise ConnectionError("its jump host is new, and has not been reached yet")
    connection = SshConnection(route, pins, patience=settings.HOST_TIMEOUT.total_seconds())
    stack.callback(connection.close)
    async with asyncio.timeout(SIGN_IN_SECONDS * (2 if route.jump else 1)):
        return await connection.open()
