"""The services that this process serves, and the replicas that it has claimed."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from uuid import UUID

from dstackd.core.async_database import in_database
from dstackd.core.coordination import coordinator
from dstackd.core.nudges import Channel
from fleets.doors import Doors
from fleets.models import Allocation
from runs.proxy.claims import Claims
from runs.proxy.failures import Failure
from runs.proxy.records import ServiceRecord, load_allocations, load_services
from runs.proxy.refreshing import Refresher
from runs.proxy.replicas import IDLE_SECONDS, Replica

RETRY_SOON = [(b"retry-after", b"5")]


class Route:
    """One for the whole life of a service, so that a request that waits sees it change."""

    def __init__(self, record: ServiceRecord) -> None:
        self.record, self.name = record, record.name
        self.prefix = f"/proxy/services/{record.project}/{record.name}".encode()
        self.replicas: list[Replica] = []
        self.has_ended = False
        self.is_settled = asyncio.Event()  # There is nothing to wait for.

    @property
    def can_wake(self) -> bool:
        return self.record.can_be_at_zero and not (self.record.is_stopping or self.has_ended)

    def follow(self, replicas: list[Replica]) -> None:
        self.replicas = replicas
        if replicas or not self.can_wake:
            self.is_settled.set()
        else:
            self.is_settled.clear()

    def unavailable(self, what: str = "has no ready replica") -> Failure:
        why = "It has ended." if self.has_ended else self.record.why_unready
        return Failure(503, f"Service '{self.name}' {what}. {why}", RETRY_SOON)


class Routes:
    def __init__(self) -> None:
        self.by_project: dict[str, dict[str, Route]] = {}
        self._by_run: dict[UUID, Route] = {}
        self._replicas: dict[UUID, Replica] = {}  # Also those that are leaving, until they are idle.
        self._claims, self._doors = Claims(), Doors()
        self._is_subscribed = False
        self.refresher = Refresher(self._load, self.are_in_use)
        self.refresh = self.refresher.refresh

    def are_in_use(self) -> bool:
        return bool(self._by_run or self._replicas)

    async def find(self, project: str, name: str) -> Route:
        # After a time without a heartbeat, the replicas' ports may be other jobs'.
        if self.refresher.is_stale or name not in self.by_project.get(project, ()):
            await self.refresh()
        if (route := self.by_project.get(project, {}).get(name)) is None:
            raise self.missing(f"Project '{project}' has no active service '{name}'.")
        return route

    def missing(self, message: str) -> Failure:
        return database_is_away() if self.refresher.is_failing else Failure(404, message)

    async def leave(self) -> None:
        await in_database(self._claims.leave)

    async def _load(self) -> None:
        if not self._is_subscribed:
            loop = asyncio.get_running_loop()
            await asyncio.to_thread(coordinator().subscribe, Channel.ROUTES, lambda _: self._call(loop))
            self._is_subscribed = True
        self._let_go()
        held_ids = set(self._replicas)
        # The way to one that cannot be reached may have changed.
        reached_ids = {job_id for job_id, replica in self._replicas.items() if not replica.is_avoided}
        known = {run_id: route.record for run_id, route in self._by_run.items()}

        def read() -> tuple[list[ServiceRecord], dict[UUID, UUID], list[Allocation]]:
            registered = self._claims.renew(held_ids)
            records = load_services(known, set(registered.values()))
            return records, registered, load_allocations(registered.keys() - reached_ids)

        records, registered, allocations = await in_database(read)
        self._follow_replicas(registered, allocations)
        self._follow_services(records, registered)

    def _call(self, loop: asyncio.AbstractEventLoop) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(self.refresher.ask)

    def _let_go(self) -> None:
        for replica in list(self._replicas.values()):
            replica.close_idle(older_than=IDLE_SECONDS if replica.is_registered else 0)
            if not replica.is_registered and not replica.busy:
                del self._replicas[replica.job_id]
        self._doors.forget_all_but(self._replicas)

    def _follow_replicas(self, registered: Mapping[UUID, UUID], allocations: list[Allocation]) -> None:
        for allocation in allocations:
            assert allocation.port is not None
            self._doors.learn(allocation)
            if allocation.id not in self._replicas:
                replica = Replica(allocation.id, allocation.port, self._doors, self.refresher.ask)
                self._replicas[allocation.id] = replica
        for job_id, replica in self._replicas.items():
            replica.is_registered = job_id in registered
            if not replica.is_registered and not replica.busy:
                self.refresher.ask()

    def _follow_services(self, records: list[ServiceRecord], registered: Mapping[UUID, UUID]) -> None:
        replicas: defaultdict[UUID, list[Replica]] = defaultdict(list)
        for job_id, run_id in registered.items():
            replicas[run_id].append(self._replicas[job_id])
        earlier, self._by_run, self.by_project = self._by_run, {}, {}
        for record in records:
            route = earlier.pop(record.run_id, None) or Route(record)
            route.record = record
            route.follow(replicas[record.run_id])
            self._by_run[record.run_id] = self.by_project.setdefault(record.project, {})[record.name] = route
        for route in earlier.values():
            route.has_ended = True
            route.follow([])


def database_is_away() -> Failure:
    return Failure(503, "The server's database is away. Try again.", RETRY_SOON)
