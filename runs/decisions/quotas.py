"""What is left of each project's and user's quotas and budget, as a pass goes on."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, time, timedelta
from typing import NamedTuple
from uuid import UUID

from dstackd.core.specs.sharing import ANY_GPU, month_of
from runs.decisions.seats import Seat, Waiting
from runs.decisions.standing import Limits, Owner, Standing, Tenant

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
class _Account:
    limits: Limits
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


class Quotas:
    def __init__(self, standing: Standing) -> None:
        self._now = standing.now
        self._month_ends_at = datetime.combine(
            (month_of(standing.now) + timedelta(31)).replace(day=1), time(), UTC
        )
        self._accounts = {owner: _Account(it) for owner, it in standing.limits.items() if it.has_quota}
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
            account.host_ids.add(tenant.host_id)
            account.run_ids.add(tenant.run_id)
            account.committed += tenant.price * self._hours_until(tenant.ends_by)

    def why_not(self, waiting: Waiting, take: Take) -> str | None:
        """As if each of its nodes took that, so that any seats that pass can be had together."""
        if not self._accounts:
            return None
        reasons = (self._why_not(*each, waiting, take) for each in self._accounts_of(waiting.owner))
        return next(filter(None, reasons), None)

    def most_price(self, waiting: Waiting) -> float | None:
        """For each of its nodes."""
        prices = (self._most_price(account, waiting) for _, account in self._accounts_of(waiting.owner))
        return min((price for price in prices if price is not None), default=None)

    def _why_not(self, owner: Owner, account: _Account, waiting: Waiting, take: Take) -> str | None:
        limits, nodes = account.limits, waiting.demand.nodes
        most = limits.max_active_runs
        if most is not None and waiting.run_id not in account.run_ids and len(account.run_ids) >= most:
            return f"The quota of {limits.whose} for active runs, {most}, is in use"
        if kinds := self._kinds_lacking(owner, account, waiting, take):
            gpus = "GPUs" if kinds[0] == ANY_GPU else f"{kinds[0].upper()} GPUs"
            return f"The quota of {limits.whose} for {gpus}, {limits.max_gpus[kinds[0]]}, has too few left"
        most = limits.max_instances
        if most is not None and take.host_id not in account.host_ids and len(account.host_ids) + nodes > most:
            return f"The quota of {limits.whose} for instances, {most}, has too few left"
        if take.price and (price := self._most_price(account, waiting)) is not None and take.price > price:
            return f"The monthly budget of {limits.whose} has too little left"
        return None

    def _kinds_lacking(self, owner: Owner, account: _Account, waiting: Waiting, take: Take) -> list[str]:
        count = take.gpu_count * waiting.demand.nodes
        is_borrower = owner.user_id is None and account.limits.may_borrow
        # What a project has borrowed never keeps its firm runs from its own quota.
        held = account.firm_gpus if is_borrower and waiting.rank.is_firm else account.gpus
        kinds = account.kinds_over(held, take.gpu_name, count)
        return [kind for kind in kinds if not (is_borrower and waiting.borrows and count <= self._idle(kind))]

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
