"""Getting a request to the least busy replica that takes it."""

import asyncio
import time
from collections.abc import Container

from django.conf import settings

from runs.proxy.connections import Broken, Connection, Request
from runs.proxy.failures import Failure
from runs.proxy.replicas import CHECK_SECONDS, Dial, Replica, discard
from runs.proxy.routes import Route, Routes
from runs.proxy.traffic import Traffic

HEAD_START_SECONDS = 0.3  # Of one replica's connection, before the next is tried beside it.
MAX_SENDINGS = 3  # A request that crashes replicas must not get to all of them.


class Delivery:
    """Entering it gives a connection that has the answer's head. The replica is busy until it is left."""

    def __init__(self, routes: Routes, traffic: Traffic, route: Route, request: Request) -> None:
        self._routes, self._traffic, self._route, self._request = routes, traffic, route, request
        self._refusals: dict[Replica, str] = {}
        self._failed: set[Replica] = set()
        self._is_counted = False

    async def __aenter__(self) -> Connection:
        for _ in range(MAX_SENDINGS):
            self._replica, self._connection = await self._connect()
            try:
                self._connection.ask(self._request)
                await self._await_head()
                return self._connection
            except BaseException as error:
                await self.__aexit__()
                if not isinstance(error, Broken):
                    raise
                self._failed.add(self._replica)
                problem = str(error)
            if not self._request.is_repeatable:
                break
        raise Failure(502, f"A replica of service '{self._route.name}' {problem}. See its logs.")

    async def __aexit__(self, *_: object) -> None:
        self._replica.release(self._connection)

    async def _await_head(self) -> None:
        replica, connection = self._replica, self._connection
        while not await connection.has_head(within=CHECK_SECONDS):
            waited, limit = time.monotonic() - connection.used_at, settings.REPLICA_TIMEOUT.total_seconds()
            if waited > limit:
                raise Failure(504, f"Service '{self._route.name}' did not answer within {limit:.0f} s.")
            replica.check()  # A kept-alive connection does not show that its host has gone.
            has_other = any(not other.is_avoided for other in self._route.replicas)
            if replica.is_avoided and replica.is_registered and has_other and self._request.is_repeatable:
                raise Broken("cannot be reached")

    async def _connect(self) -> tuple[Replica, Connection]:
        while True:
            if self._routes.refresher.is_stale:  # The process may have been frozen under this request.
                await self._routes.refresh()
            replica = self._choose()
            if replica is None:
                await self._await_replica()
                continue
            self._count()
            # After a failure the other idle ones may be just as dead.
            is_trusted = replica not in self._failed
            if is_trusted and (idle := replica.take_idle(is_repeatable=self._request.is_repeatable)):
                replica.hold()
                return replica, idle
            if (found := await self._race(replica)) is not None:
                return found

    def _choose(self, besides: Container[Replica] = ()) -> Replica | None:
        best, best_rank = None, None
        for replica in self._route.replicas:
            if replica in self._refusals or replica in besides:
                continue
            rank = (replica.is_avoided, replica in self._failed, replica.busy, replica.chosen_at)
            if replica.is_avoided:
                replica.check()
            if best_rank is None or rank < best_rank:
                best, best_rank = replica, rank
        return best

    async def _race(self, first: Replica) -> tuple[Replica, Connection] | None:
        dials: dict[Replica, Dial] = {}
        candidate: Replica | None = first
        try:
            while candidate is not None or dials:
                if candidate is not None:
                    candidate.hold()
                    dials[candidate] = candidate.dial()
                await asyncio.wait(dials.values(), timeout=HEAD_START_SECONDS, return_when="FIRST_COMPLETED")
                for replica in [replica for replica, dial in dials.items() if dial.done()]:
                    outcome = dials.pop(replica).result()
                    if isinstance(outcome, Connection):
                        return replica, outcome
                    self._refusals[replica] = outcome
                    replica.release()
                for replica in dials:
                    replica.is_avoided = True
                candidate = self._choose(besides=dials)
            return None
        finally:
            for replica, dial in dials.items():
                dial.add_done_callback(discard)
                replica.release()

    async def _await_replica(self) -> None:
        route = self._route
        await self._routes.refresh()  # One may have been registered a moment ago.
        if self._choose() is not None:
            return
        if route.replicas:
            why = self._refusals[route.replicas[0]]
            raise Failure(502, f"No replica of service '{route.name}' takes connections. {why}")
        if not route.can_wake:
            raise route.unavailable()
        self._traffic.require_room(route)
        self._count()
        await self._traffic.wake(route)

    def _count(self) -> None:
        if not self._is_counted:
            self._is_counted = True
            self._traffic.count(self._route)
