"""A web process's own SSH connections to hosts, so that users' traffic never delays the link."""

import asyncio
from collections.abc import Awaitable, Callable, Container
from contextlib import AsyncExitStack
from typing import TypeVar
from uuid import UUID

import asyncssh
from django.conf import settings

from dstackd.core.async_database import in_database
from dstackd.core.streams import FAST_CIPHERS
from fleets.models import Instance
from fleets.ssh.hosts import Login, Route

CONNECT_SECONDS = 15
_KEEPALIVES = 8  # Spread over the time for which a host may be silent.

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
            return await opener(connection)
        except asyncssh.ChannelOpenError:
            await asyncio.sleep(0)  # A connection that has just been lost says so one turn later.
            if not connection.is_closed():
                raise
        return await opener(await self._to(instance_id))  # It had died unnoticed, as in an outage.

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
    if route.jump and "jump" not in pins:
        raise ConnectionError("its jump host is new, and has not been reached yet")
    tunnel = await _sign_in(stack, route.jump, pins["jump"], None) if route.jump else None
    return await _sign_in(stack, route.host, pins["host"], tunnel)


async def _sign_in(stack: AsyncExitStack, login: Login, pin: str, tunnel: Connection | None) -> Connection:
    key_type = pin.split()[0]
    connection = await asyncssh.connect(
        login.hostname,
        login.port,
        tunnel=tunnel,
        username=login.user,
        client_keys=[asyncssh.import_private_key(login.key.openssh, unsafe_skip_rsa_key_validation=True)],
        client_factory=lambda: _Pinned(pin),
        known_hosts=([], [], []),
        server_host_key_algs="rsa-sha2-512,rsa-sha2-256" if key_type == "ssh-rsa" else key_type,
        encryption_algs="^" + ",".join(FAST_CIPHERS),
        compression_algs=None,
        connect_timeout=CONNECT_SECONDS,
        keepalive_interval=settings.HOST_TIMEOUT.total_seconds() / _KEEPALIVES,
        keepalive_count_max=_KEEPALIVES,
        # Nothing of the server's own account may play a part.
        config=None,
        agent_path=None,
        gss_host=None,
        x509_trusted_certs=None,
    )
    stack.callback(connection.abort)
    return connection


class _Pinned(asyncssh.SSHClient):
    def __init__(self, pin: str) -> None:
        self._pin = pin

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        return f"{key.get_algorithm()} {key.get_fingerprint()}" == self._pin
