"""The scheduling pass: from a queue and a snapshot of a domain to who goes where, and who makes way."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from uuid import UUID

from dstackd.core.specs.sharing import Discipline
from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import Host
from runs.decisions import advice
from runs.decisions.candidates import Supply
from runs.decisions.fairness import Shares
from runs.decisions.floor import Floor, Reservation
from runs.decisions.placement import Allowed, Board
from runs.decisions.preemption import Preemptions
from runs.decisions.quotas import Quotas, Take
from runs.decisions.reservations import Options, decide_reservation, strict_reservation
from runs.decisions.seats import Decision, Launching, NoRoom, Outlook, Placed, Seat, Shape, Waiting
from runs.decisions.standing import Standing, Tenant
from runs.statuses import JobReason

MAX_PREEMPTING = 16  # Replicas that make room at one time. Each costs a look at every host.


def decide_round(
    queue: Sequence[Waiting], supplies: Mapping[UUID, Supply], standing: Standing
) -> dict[UUID, Decision]:
    """`queue` is oldest first within a rank, and `supplies` are by project. The result is in turn."""
    return Round(queue, supplies, standing).play()


def by_project(queue: Sequence[Waiting]) -> dict[UUID, list[Waiting]]:
    queues: defaultdict[UUID, list[Waiting]] = defaultdict(list)
    for waiting in queue:
        queues[waiting.owner.project_id].append(waiting)
    return queues


class Round:
    def __init__(self, queue: Sequence[Waiting], supplies: Mapping[UUID, Supply], standing: Standing) -> None:
        self.newcomers: list[Tenant] = []  # Those that it has given blocks to.
        self._queue, self._standing = queue, standing
        queues = by_project(queue)
        self._floor, self._quotas, self._shares = Floor(standing), Quotas(standing), Shares(standing, queues)
        self._preemptions, self._preempting = Preemptions(standing, self._floor), 0
        self._boards = {it: Board(supplies[it], own, self._floor, self._quotas) for it, own in queues.items()}
        # Room only shrinks in a pass, so one refusal stands for all that are alike.
        self._refusals: dict[Hashable, NoRoom] = {}
        self._without_victims: set[Hashable] = set()
        self._without_reservation: set[Hashable] = set()
        self._advice: dict[Shape, str] = {}
        self._awaited_ids: set[UUID] = set()  # The hosts that replicas have reserved, to wait there.
        self._wanted_ids: set[UUID] = set()  # All that those could use.

    def play(self) -> dict[UUID, Decision]:
        decisions, borrowers = {}, []
        for waiting in self._shares.in_turn(self._queue):
            decision = decisions[waiting.job_id] = self._decide(waiting)
            if isinstance(decision, NoRoom) and decision.is_over_quota and self._may_borrow(waiting):
                borrowers.append(replace(waiting, borrows=True))
        # Last, so that they get only what no owner wants.
        for waiting in self._shares.in_turn(borrowers):
            decisions[waiting.job_id] = self._decide(waiting)
        return decisions

    def _may_borrow(self, waiting: Waiting) -> bool:
        return not waiting.rank.is_firm and self._standing.limits_of(waiting.owner.project).may_borrow

    def _decide(self, waiting: Waiting) -> Decision:
        board = self._boards[waiting.owner.project_id]
        waiting = board.in_its_fleet(waiting)
        # A run that is active may add replicas where another may not start.
        lane = waiting.lane, self._quotas.is_active(waiting)
        if refusal := self._refusals.get(lane):
            return refusal
        decision = self._over_quota(board, waiting) or board.place(waiting)
        if not isinstance(decision, NoRoom):
            self._charge(waiting, decision)
            return decision
        if decision.outlook is Outlook.BUSY and decision.reason is JobReason.NO_CAPACITY:
            decision = self._make_room(board, waiting, decision)
        if decision.is_over_quota and not decision.reserves:
            decision = self._keep_quota(board, waiting, decision)
        if decision.outlook is not Outlook.STARTING and not decision.reserves:
            self._refusals[lane] = decision
        return decision

    def _over_quota(self, board: Board, waiting: Waiting) -> NoRoom | None:
        """Saves a look at every idle host. With a quota of instances, the host matters."""
        if not self._quotas.apply_to(waiting.owner) or self._quotas.count_instances_of(waiting.owner):
            return None
        reasons = self._quota_by_kind(board, waiting).values()
        if not reasons or not all(reasons) or any(it.offers for it in board.candidates_of(waiting).fleets):
            return None
        return NoRoom(next(filter(None, reasons)), Outlook.BUSY, is_over_quota=True)

    def _quota_by_kind(self, board: Board, waiting: Waiting) -> dict[object, str | None]:
        samples = (seat for it in board.candidates_of(waiting).fleets for seat in it.sample_seats)
        return {it.host.kind: self._quotas.why_not(waiting, Take.of(it, is_anywhere=True)) for it in samples}

    def _counted_hosts(self, board: Board, waiting: Waiting, kinds: frozenset[object]) -> frozenset[UUID]:
        """Of other kinds than those, the hosts that it may have since its owner is on them already."""
        counted, allowed = self._quotas.counted_host_ids(waiting.owner), set()
        for candidate in board.candidates_of(waiting).fleets if counted else ():
            for seat in (it for it in candidate.sample_seats if it.host.kind not in kinds):
                ids = (it.id for it in candidate.hosts if it.id in counted and it.kind == seat.host.kind)
                take = Take.of(seat)
                allowed |= {it for it in ids if not self._quotas.why_not(waiting, take._replace(host_id=it))}
        return frozenset(allowed)

    def _make_room(self, board: Board, waiting: Waiting, refusal: NoRoom) -> NoRoom:
        reasons = self._quota_by_kind(board, waiting)
        kinds = frozenset(kind for kind, why in reasons.items() if why is None)
        allowed = Allowed(kinds, self._counted_hosts(board, waiting, kinds))
        if reasons and not any(allowed):
            return NoRoom(next(filter(None, reasons.values())), Outlook.BUSY, is_over_quota=True)
        may_insist = any(allowed) and not waiting.borrows
        if made := may_insist and (
            self._preempt(board, waiting, allowed) or self._reserve(board, waiting, allowed, refusal)
        ):
            return made
        if refusal.detail or refusal.is_over_quota:
            return refusal
        if waiting.shape not in self._advice:
            fleets = board.candidates_of(waiting).fleets
            self._advice[waiting.shape] = advice.room_for_less(waiting.demand, fleets, self._floor)
        return replace(refusal, detail=self._advice[waiting.shape])

    def _preempt(self, board: Board, waiting: Waiting, allowed: Allowed) -> NoRoom | None:
        alike, is_its_turn = (waiting.shape, waiting.rank, allowed), self._preempting < MAX_PREEMPTING
        if not self._preemptions.are_possible or (waiting.may_wait and not is_its_turn):
            return None
        if alike in self._without_victims:
            return None
        options, evicts, clearing = board.options(waiting, allowed), self._evicts(waiting), None
        if self._preemptions.could_help(options, evicts):
            if not is_its_turn:
                return NoRoom("Preemptible runs are making room for other runs first", Outlook.SOON)
            clearing = self._preemptions.find(waiting.demand.nodes, options, evicts)
        if clearing is None:
            self._without_victims.add(alike)
            return None
        self._preempting += 1
        board.keep_in_fleet(waiting, clearing.fleet_id)
        self._floor.reserve(Reservation(waiting, clearing.seats, self._floor.now, is_strict=True))
        self._charge_seats(waiting, clearing.seats, has_them=False)
        is_forced = any(it.is_requeued or not it.is_leaving for it in clearing.tenants)
        why = f"{'Preemptible runs' if is_forced else 'Jobs that are ending'} are making room for it"
        victims = self._preemptions.commit(clearing)
        borrowers = {it.run_id for it in clearing.tenants if not waiting.rank.may_preempt(it.rank)}
        return NoRoom(why, Outlook.STARTING, reserves=True, victims=victims, borrowers=frozenset(borrowers))

    def _evicts(self, waiting: Waiting) -> Callable[[Tenant], bool]:
        """A project within its quota of GPUs takes back what others have borrowed, whatever their rank."""
        has_quota = self._standing.limits_of(waiting.owner.project).max_gpus
        borrowed = self._quotas.borrowing_run_ids if has_quota else ()
        return lambda tenant: (
            waiting.rank.may_preempt(tenant.rank)
            or (tenant.run_id in borrowed and tenant.owner.project_id != waiting.owner.project_id)
        )

    def _may_reserve(self, waiting: Waiting) -> bool:
        return waiting.may_wait and not waiting.borrows and self._discipline(waiting) is not Discipline.GREEDY

    def _discipline(self, waiting: Waiting) -> Discipline:
        return self._standing.limits_of(waiting.owner.project).discipline

    def _reserve(self, board: Board, waiting: Waiting, allowed: Allowed, refusal: NoRoom) -> NoRoom | None:
        alike = waiting.shape, allowed
        if not self._may_reserve(waiting) or alike in self._without_reservation:
            return None
        self._without_reservation.add(alike)
        wanted = board.options(waiting, allowed)
        options = self._where_first_in_line(wanted)
        if (reservation := decide_reservation(waiting, options, self._floor, self._evicts(waiting))) is None:
            return None
        is_strict = self._discipline(waiting) is Discipline.STRICT
        held = strict_reservation(reservation, wanted) if is_strict else reservation
        self._floor.reserve(held)
        self._awaited_ids.update(seat.host.id for seat in held.seats)
        self._wanted_ids.update(host.id for _, hosts in wanted for host in hosts)
        self._quotas.keep_until(waiting, _take_on(reservation.seats[0].host, options), reservation.starts_by)
        if reservation.starts_by is None and _needs_one_block(board, waiting):
            return None  # It takes the next that comes free, so there is nothing to store or to tell.
        return replace(refusal, detail=advice.being_next(reservation), reserves=True)

    def _where_first_in_line(self, options: Options) -> Options:
        """Behind one that waits for a host that it wants too, that is only where the other cannot go."""
        is_behind = any(host.id in self._awaited_ids for _, hosts in options for host in hosts)
        closed = self._wanted_ids if is_behind else ()
        reserved = self._floor.reserved_host_ids
        return [
            (candidate, [host for host in hosts if host.id not in closed and host.id not in reserved])
            for candidate, hosts in options
        ]

    def _keep_quota(self, board: Board, waiting: Waiting, refusal: NoRoom) -> NoRoom:
        if self._quotas.count_gpus_of(waiting.owner) and self._may_reserve(waiting):
            for take in board.sample_takes(waiting):
                if until := self._quotas.keep_lacking(waiting, take):
                    why = self._quotas.why_not(waiting, take) or refusal.why
                    return replace(refusal, why=why, detail=advice.keeping_quota(until), reserves=True)
        return refusal

    def _charge(self, waiting: Waiting, decision: Placed | Launching) -> None:
        self._charge_seats(waiting, decision.seats, has_them=True)
        if isinstance(decision, Launching):
            take = Take(decision.gpu_name, decision.gpu_count, decision.expected.price)
            for node in range(len(decision.seats), waiting.demand.nodes):
                self._add_tenant(waiting, take._replace(host_id=UUID(int=waiting.job_id.int ^ node)), ())

    def _charge_seats(self, waiting: Waiting, seats: Sequence[Seat], *, has_them: bool) -> None:
        for seat in seats:
            tenant = self._add_tenant(waiting, Take.of(seat), seat.blocks)
            if has_them:
                self._floor.tenants[seat.host.id].append(tenant)
                self.newcomers.append(tenant)

    def _add_tenant(self, waiting: Waiting, take: Take, blocks: Blocks) -> Tenant:
        assert take.host_id is not None
        now, is_service = self._floor.now, waiting.demand.port is not None
        tenant = Tenant(
            waiting.run_id or waiting.job_id,
            waiting.owner,
            waiting.rank,
            take.host_id,
            blocks,
            take.gpu_name,
            take.gpu_count,
            take.price,
            since=now,
            ends_by=waiting.ends_by(now),
            is_service=is_service,
        )
        self._quotas.charge(tenant)
        self._shares.charge(tenant)
        return tenant


def _take_on(host: Host, options: Options) -> Take:
    """Once it is empty. A reservation may be for more."""
    samples = (seat for candidate, _ in options for seat in candidate.sample_seats)
    return Take.of(next(seat for seat in samples if seat.host.kind == host.kind))


def _needs_one_block(board: Board, waiting: Waiting) -> bool:
    samples = (seat for candidate in board.candidates_of(waiting).fleets for seat in candidate.sample_seats)
    return waiting.demand.nodes == 1 and all(len(seat.blocks) == 1 for seat in samples)
