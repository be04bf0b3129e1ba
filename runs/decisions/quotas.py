"""What is left of each project's and user's quotas and budget, as a pass goes on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta
from typing import NamedTuple
from uuid import UUID

from dstackd.core.specs.sharing import ANY_GPU, month_of
from runs.decisions.seats import Seat, Waiting
from runs.decisions.standing import UNKNOWN_END, Limits, Owner, Rank, Standing, Tenant

UNLIMITED_COSTS_FOR = timedelta(hours=1)  # What a job without `max_duration` is expected to run yet.


class Take(NamedTuple):
    """What one node of a replica would hold."""

    gpu_name: str
    gpu_count: int
    price: float
    host_id: UUID | None = None  # None: an instance that its owner does not use yet.

    @classmethod
    def of(cls, seat: Seat, *, is_anywhere: bool = False) -> "Take":
        return cls(seat.host.gpu_name, len(seat.gpus), seat.price, None if is_anywhere else seat.host.id)


@dataclass
class _Kept:
    """GPUs of a quota are reserved as blocks are, or its smaller runs would take each that comes free."""

    name: str  # Of the run that they are for.
    until: datetime  # When that should start.
    spare: int  # For jobs that will not have ended by then.

    def is_outlasted_by(self, end: datetime | None) -> bool:
        return end is None or self.until == UNKNOWN_END or end > self.until


@dataclass
class _Account:
    limits: Limits
    may_borrow: bool
    tenants: list[Tenant] = field(default_factory=list)
    kept: dict[str, _Kept] = field(default_factory=dict)  # By kind of GPU.
    gpus: Counter[str] = field(default_factory=Counter)
    firm_gpus: Counter[str] = field(default_factory=Counter)
    host_ids: set[UUID] = field(default_factory=set)
    run_ids: set[UUID] = field(default_factory=set)
    committed: float = 0  # In dollars.

    def kinds_over(self, held: Counter[str], gpu_name: str, count: int) -> list[str]:
        most = self.limits.max_gpus
        return [
            kind for kind in (gpu_name, ANY_GPU) if count and kind in most and held[kind] + count > most[kind]
        ]

    def held_against(self, rank: Rank) -> Counter[str]:
        """What a project has borrowed never keeps its firm runs from its own quota."""
        return self.firm_gpus if self.may_borrow and rank.is_firm else self.gpus

    def binds(self, rank: Rank) -> bool:
        return rank.is_firm or not self.may_borrow

    def kept_from(self, rank: Rank, gpu_name: str, end: datetime | None) -> dict[str, _Kept]:
        kinds = (gpu_name, ANY_GPU) if self.kept and self.binds(rank) else ()
        return {kind: it for kind in kinds if (it := self.kept.get(kind)) and it.is_outlasted_by(end)}

    def keep(self, waiting: Waiting, kind: str, count: int, not_before: datetime) -> _Kept | None:
        """Only for the first to ask, and not if services, which never end, leave too few."""
        most = self.limits.max_gpus.get(kind)
        if most is None or not 0 < count <= most or kind in self.kept or not self.binds(waiting.rank):
            return None
        endings = sorted(
            (not_before if it.is_leaving else it.ends_by or UNKNOWN_END, it.is_service, it.gpu_count)
            for it in self.tenants
            if kind in (it.gpu_name, ANY_GPU) and self.binds(it.rank)
        )
        spare_now = most - count - self.held_against(waiting.rank)[kind]
        spare, until = spare_now, not_before
        for end, is_service, gpus in endings:
            if spare >= 0 and (end > until or until == UNKNOWN_END):
                break
            if is_service and end == UNKNOWN_END:
                return None
            spare, until = spare + gpus, max(until, end)
        self.kept[kind] = _Kept(waiting.name, until, spare_now if until == UNKNOWN_END else spare)
        return self.kept[kind]

    def describe(self, kind: str) -> str:
        gpus = "GPUs" if kind == ANY_GPU else f"{kind.upper()} GPUs"
        return f"The quota of {self.limits.whose} for {gpus}, {self.limits.max_gpus[kind]},"


class Quotas:
    def __init__(self, standing: Standing) -> None:
        self._now = standing.now
        self._month_ends_at = datetime.combine(
            (month_of(standing.now) + timedelta(31)).replace(day=1), time(), UTC
        )
        self._accounts = {
            owner: _Account(it, owner.user_id is None and it.may_borrow)
            for owner, it in standing.limits.items()
            if it.has_quota
        }
        self._run_ids: set[UUID] = set()
        self.borrowing_run_ids: set[UUID] = set()  # Those beyond their project's quota: the newest.
        if self._accounts:
            for tenant in sorted(standing.tenants, key=lambda it: (not it.rank.is_firm, it.since)):
                self.charge(tenant)

    def apply_to(self, owner: Owner) -> bool:
        return bool(self._accounts) and (owner in self._accounts or owner.project in self._accounts)

    def count_gpus_of(self, owner: Owner) -> bool:
        return any(account.limits.max_gpus for _, account in self._accounts_of(owner))

    def count_instances_of(self, owner: Owner) -> bool:
        return any(account.limits.max_instances is not None for _, account in self._accounts_of(owner))

    def counted_host_ids(self, owner: Owner) -> set[UUID]:
        """The instances that a quota of them has counted already."""
        accounts = (it for _, it in self._accounts_of(owner) if it.limits.max_instances is not None)
        return {host_id for account in accounts for host_id in account.host_ids}

    def is_active(self, waiting: Waiting) -> bool:
        """Only a service can both hold room and wait for some."""
        return waiting.demand.port is not None and waiting.run_id in self._run_ids

    def charge(self, tenant: Tenant) -> None:
        self._run_ids.add(tenant.run_id)
        for owner, account in self._accounts_of(tenant.owner):
            is_over = account.kinds_over(account.gpus, tenant.gpu_name, tenant.gpu_count)
            if is_over and owner.user_id is None and not tenant.rank.is_firm:
                self.borrowing_run_ids.add(tenant.run_id)
            for kind in (tenant.gpu_name, ANY_GPU):
                account.gpus[kind] += tenant.gpu_count
                account.firm_gpus[kind] += tenant.gpu_count if tenant.rank.is_firm else 0
            for kept in account.kept_from(tenant.rank, tenant.gpu_name, tenant.ends_by).values():
                kept.spare -= tenant.gpu_count
            account.tenants.append(tenant)
            account.host_ids.add(tenant.host_id)
            account.run_ids.add(tenant.run_id)
            account.committed += tenant.price * self._hours_until(tenant.ends_by)

    def why_not(self, waiting: Waiting, take: Take) -> str | None:
        """As if each of its nodes took that, so that any seats that pass can be had together."""
        if not self._accounts:
            return None
        reasons = (self._why_not(account, waiting, take) for _, account in self._accounts_of(waiting.owner))
        return next(filter(None, reasons), None)

    def keep_until(self, waiting: Waiting, take: Take, start: datetime | None) -> None:
        """So that it is still within its quotas once the room that it has reserved is free."""
        for _, account in self._accounts_of(waiting.owner):
            for kind in (take.gpu_name, ANY_GPU):
                account.keep(waiting, kind, take.gpu_count * waiting.demand.nodes, start or UNKNOWN_END)

    def keep_lacking(self, waiting: Waiting, take: Take) -> datetime | None:
        """Of the first quota that it lacks GPUs in, so that one at their user's limit holds up no other user.

        Return when there should be enough, if they are now kept for it.
        """
        count = take.gpu_count * waiting.demand.nodes
        for _, account in self._accounts_of(waiting.owner):
            held = account.held_against(waiting.rank)
            for kind in account.kinds_over(held, take.gpu_name, count):
                is_needed = waiting.is_reserving or held[kind] < account.limits.max_gpus[kind]
                if not is_needed or self.why_not(waiting, take._replace(gpu_count=0)):
                    return None
                kept = account.keep(waiting, kind, count, self._now)
                return kept.until if kept else None
        return None

    def most_price(self, waiting: Waiting) -> float | None:
        """For each of its nodes."""
        prices = (self._most_price(account, waiting) for _, account in self._accounts_of(waiting.owner))
        return min((price for price in prices if price is not None), default=None)

    def _why_not(self, account: _Account, waiting: Waiting, take: Take) -> str | None:
        limits, nodes = account.limits, waiting.demand.nodes
        most = limits.max_active_runs
        if most is not None and waiting.run_id not in account.run_ids and len(account.run_ids) >= most:
            return f"The quota of {limits.whose} for active runs, {most}, is in use"
        if why := self._why_no_gpus(account, waiting, take):
            return why
        most = limits.max_instances
        if most is not None and take.host_id not in account.host_ids and len(account.host_ids) + nodes > most:
            return f"The quota of {limits.whose} for instances, {most}, has too few left"
        if take.price and (price := self._most_price(account, waiting)) is not None and take.price > price:
            return f"The monthly budget of {limits.whose} has too little left"
        return None

    def _why_no_gpus(self, account: _Account, waiting: Waiting, take: Take) -> str | None:
        count = take.gpu_count * waiting.demand.nodes
        for kind in account.kinds_over(account.held_against(waiting.rank), take.gpu_name, count):
            if not (account.may_borrow and waiting.borrows and count <= self._idle(kind)):
                return f"{account.describe(kind)} has too few left"
        for kind, kept in account.kept_from(waiting.rank, take.gpu_name, waiting.ends_by(self._now)).items():
            if count > max(kept.spare, 0):
                return f"{account.describe(kind)} is kept for run {kept.name}"
        return None

    def _idle(self, kind: str) -> int:
        projects = (account for owner, account in self._accounts.items() if owner.user_id is None)
        return sum(it.limits.max_gpus[kind] - it.gpus[kind] for it in projects if kind in it.limits.max_gpus)

    def _most_price(self, account: _Account, waiting: Waiting) -> float | None:
        if account.limits.money_left is None:
            return None
        hours = self._hours_until(waiting.ends_by(self._now)) * waiting.demand.nodes
        return max(account.limits.money_left - account.committed, 0) / hours

    def _hours_until(self, end: datetime | None) -> float:
        """In this month, and never quite none."""
        end = min(end or self._now + UNLIMITED_COSTS_FOR, self._month_ends_at)
        return max(end - self._now, timedelta(seconds=1)) / timedelta(hours=1)

    def _accounts_of(self, owner: Owner) -> Iterator[tuple[Owner, _Account]]:
        return (
            (it, self._accounts[it]) for it in dict.fromkeys((owner, owner.project)) if it in self._accounts
        )
