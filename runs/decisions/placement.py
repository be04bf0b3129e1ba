"""Finds room for one project's replicas: on its hosts, on those that are starting, or by a launch."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple
from uuid import UUID

from backends.offers import Offer
from backends.resources import DEFAULT_GPU, Range
from fleets.decisions.blocks import decide_total_blocks
from fleets.decisions.capacity import DETACHING, IMAGINED_FLEET_ID, FleetCapacity, Host
from fleets.decisions.requisitions import Requisition
from fleets.decisions.volumes import VolumeFacts
from runs.decisions.advice import way_past
from runs.decisions.candidates import Candidate, Candidates, Supply, find_candidates
from runs.decisions.demand import PORT_VARIABLE, Demand
from runs.decisions.floor import Floor, Reservation, without
from runs.decisions.quotas import Quotas, Take
from runs.decisions.reservations import Options
from runs.decisions.seats import Decision, Launching, NoRoom, Outlook, Placed, Seat, Shape, Waiting
from runs.decisions.standing import Standing
from runs.decisions.vacancies import Vacancies
from runs.statuses import JobReason

MAX_OFFERS_WEIGHED = 100  # Against a quota.

_NO_PORT = 0


def decide_placements(queue: Sequence[Waiting], supply: Supply) -> dict[UUID, Decision]:
    """Go through `queue` in order, with no policy. A replica gets all of its seats or none."""
    board = Board.without_policy(supply, queue)
    return {waiting.job_id: board.place(board.in_its_fleet(waiting)) for waiting in queue}


def decide_rented_seats(fleet: FleetCapacity, host_ids: Sequence[UUID], demand: Demand) -> Decision:
    """Each container was made for its node, with that node's volumes, so there is nothing to choose."""
    hosts = sorted(fleet.hosts, key=lambda host: host_ids.index(host.id))
    if troubled := next((host for host in hosts if host.trouble), None):
        return NoRoom(f"Instance {troubled.name} {troubled.trouble}", Outlook.SOON)
    return Placed(fleet, tuple(Seat(host, host.free_blocks, demand.port) for host in hosts))


class Allowed(NamedTuple):
    """Where a replica would be within its quotas."""

    kinds: frozenset[object]
    host_ids: frozenset[UUID]  # Of other kinds, which need no more of a quota of instances.

    def among(self, hosts: Iterable[Host]) -> list[Host]:
        kinds, host_ids = self
        return [host for host in hosts if host.kind in kinds or host.id in host_ids]


@dataclass
class _Attempt:
    """One replica's look for room, and what has kept it from some that is free."""

    waiting: Waiting
    over_quota: str | None = None
    reservation: Reservation | None = None
    has_free_hosts: bool = False  # Enough for all its nodes, reserved or not.


class Board:
    """What is left of a project's supply as the pass goes on."""

    def __init__(self, supply: Supply, queue: Sequence[Waiting], floor: Floor, quotas: Quotas) -> None:
        self._supply, self._floor, self._quotas = supply, floor, quotas
        self._replicas: defaultdict[UUID, list[Waiting]] = defaultdict(list)  # Of services, by run.
        for waiting in queue:
            if waiting.demand.port is not None:
                self._replicas[waiting.run_id or waiting.job_id].append(waiting)
        self._fleet_ids: dict[UUID | None, UUID] = {}  # By service, once this pass has picked one.
        self._volumes = dict(supply.volumes)
        growths = {fleet.id: fleet.growth for fleet in supply.fleets if fleet.growth}
        self._room = {known: growth.room for known, growth in growths.items()}
        self._coming = defaultdict(list, {known: list(growth.coming) for known, growth in growths.items()})
        floor.add(
            (it for fleet in supply.fleets for it in (*fleet.hosts, *self._coming[fleet.id])),
            supply.taken_ports,
        )
        self._free = floor.free
        self._candidates: dict[Shape, Candidates] = {}
        self._vacancies: dict[tuple[Shape, UUID], Vacancies] = {}  # By fleet.
        self._blocked: dict[tuple[Shape, bool], NoRoom] = {}  # One refusal stands for all that are alike.
        self._options: dict[tuple[Shape, Allowed], Options] = {}
        self._takes: dict[Shape, list[Take]] = {}
        self._whys: dict[tuple[Shape, bool], NoRoom] = {}

    @classmethod
    def without_policy(cls, supply: Supply, queue: Sequence[Waiting]) -> "Board":
        """It knows of no tenant and no limit."""
        return cls(supply, queue, Floor(Standing()), Quotas(Standing()))

    def in_its_fleet(self, waiting: Waiting) -> Waiting:
        if self._fleet_ids and (fleet_id := self._fleet_ids.get(waiting.run_id)):
            return replace(waiting, shape=(waiting.shape[0], waiting.shape[1]._replace(fleet_id=fleet_id)))
        return waiting

    def keep_in_fleet(self, waiting: Waiting, fleet_id: UUID) -> None:
        if waiting.run_id in self._replicas:
            self._fleet_ids[waiting.run_id] = fleet_id

    def place(self, waiting: Waiting) -> Decision:
        if waiting.shape[1].fleet_id == IMAGINED_FLEET_ID:
            return NoRoom("Its fleet is being created", Outlook.SOON)
        alike, attempt = (waiting.shape, waiting.is_paused), _Attempt(waiting)
        decision = self._blocked.get(alike) or self._check_volumes(waiting.demand) or self._find_room(attempt)
        if not isinstance(decision, NoRoom):
            self.keep_in_fleet(waiting, decision.fleet.id)
        elif decision.outlook is Outlook.STARTING:
            pass
        elif attempt.over_quota:
            return NoRoom(attempt.over_quota, Outlook.BUSY, is_over_quota=True)
        elif attempt.reservation is None:
            self._blocked[alike] = decision
        elif attempt.has_free_hosts:
            return replace(decision, detail=way_past(attempt.reservation, waiting, self._floor.now))
        return decision

    def options(self, waiting: Waiting, allowed: Allowed) -> Options:
        """The allowed hosts that could take it if their jobs were gone."""
        key = waiting.shape, allowed
        if key not in self._options or waiting.demand.volumes or waiting.demand.port:
            self._options[key] = [
                (it, [host for host in allowed.among(it.hosts) if self._could_seat_later(it, host)])
                for it in self._suiting_all(waiting)
            ]
        return self._options[key]

    def sample_takes(self, waiting: Waiting) -> list[Take]:
        """What a node would hold on each kind of host, and on each fleet's cheapest offer."""
        if waiting.shape not in self._takes:
            fleets = self.candidates_of(waiting).fleets
            seats = [seat for it in fleets for seat in it.sample_seats]
            seats += [_seat_on_new(it, it.cheapest.offer, UUID(int=0)) for it in fleets if it.cheapest]
            self._takes[waiting.shape] = [Take.of(seat, is_anywhere=True) for seat in seats]
        return self._takes[waiting.shape]

    def _check_volumes(self, demand: Demand) -> NoRoom | None:
        if why := demand.mounts.why_impossible(self._volumes):
            return NoRoom(why, Outlook.HOPELESS, JobReason.VOLUME_ERROR)
        why = demand.mounts.why_not_ready(self._volumes)
        return NoRoom(why, Outlook.SOON) if why else None

    def candidates_of(self, waiting: Waiting) -> Candidates:
        if waiting.shape not in self._candidates:
            self._candidates[waiting.shape] = find_candidates(waiting.demand, waiting.shape[1], self._supply)
        return self._candidates[waiting.shape]

    def _siblings(self, waiting: Waiting) -> Sequence[Waiting]:
        return self._replicas.get(waiting.run_id or waiting.job_id, ())

    def _suiting_all(self, waiting: Waiting) -> Sequence[Candidate]:
        """The first replica picks the fleet for the run's other groups too."""
        fleets, replicas = self.candidates_of(waiting).fleets, self._siblings(waiting)
        if len(fleets) < 2 or len(replicas) < 2:
            return fleets
        for other in {each.shape: each for each in replicas}.values():
            ids = {candidate.fleet.id for candidate in self.candidates_of(other).fleets}
            fleets = tuple(candidate for candidate in fleets if candidate.fleet.id in ids) or fleets
        return fleets

    def _find_room(self, attempt: _Attempt) -> Decision:
        waiting = attempt.waiting
        fleets, demand = self._suiting_all(waiting), waiting.demand
        if not fleets:
            return NoRoom(self.candidates_of(waiting).why_none, Outlook.NOTHING_FITS)
        vacancies = [(it, self._vacancies_in(it, waiting)) for it in fleets]
        attempt.has_free_hosts = any(len(hosts) >= demand.nodes for _, hosts in vacancies)
        replicas = len(self._siblings(waiting))
        enough = max(demand.nodes, replicas)
        ready = [(it, tuple(islice(self._seats_on(attempt, it, hosts), enough))) for it, hosts in vacancies]
        roomy = [option for option in ready if replicas > 1 and self._count_room(*option) >= replicas]
        if best := self._best_whole(roomy or ready, demand):
            return Placed(best[0].fleet, best[1], self._take(best[1], demand))
        soon = [(candidate, seats + self._coming_seats(attempt, candidate)) for candidate, seats in ready]
        if best := self._best_whole(soon, demand):
            self._take(best[1], demand)
            return NoRoom("An instance that fits is starting", Outlook.STARTING)
        possible = [(option[0], it) for option in soon if (it := self._launch_in(attempt, *option))]
        if possible and not waiting.is_paused:
            return self._commit(*min(possible, key=lambda pair: (not pair[1].seats, pair[1].expected.price)))
        if (alike := (waiting.shape, waiting.is_paused)) not in self._whys:
            self._whys[alike] = self._why_none_now(fleets, waiting)
        return self._whys[alike]

    def _vacancies_in(self, candidate: Candidate, waiting: Waiting) -> Vacancies:
        if (key := (waiting.shape, candidate.fleet.id)) not in self._vacancies:
            self._vacancies[key] = Vacancies(candidate, self._floor)
        return self._vacancies[key]

    def _seats_on(self, attempt: _Attempt, candidate: Candidate, hosts: Iterable[Host]) -> Iterator[Seat]:
        seats = (self._seat_on(attempt, candidate, it) for it in hosts if self._could_seat(candidate, it))
        return filter(None, seats)

    def _could_seat(self, candidate: Candidate, host: Host) -> bool:
        return host.trouble is None and self._has_volumes_and_port(candidate, host)

    def _could_seat_later(self, candidate: Candidate, host: Host) -> bool:
        """Detaching its volumes is the last step of a job that makes room."""
        is_sound = host.trouble is None or (
            host.trouble == DETACHING and any(it.is_leaving for it in self._floor.tenants[host.id])
        )
        return is_sound and self._has_volumes_and_port(candidate, host)

    def _has_volumes_and_port(self, candidate: Candidate, host: Host) -> bool:
        demand = candidate.demand
        if demand.volumes and not demand.mounts.can_go_to(host.id, host.offer.place, self._volumes):
            return False
        return demand.port is None or self._port_on(candidate, host) != _NO_PORT

    def _seat_on(self, attempt: _Attempt, candidate: Candidate, host: Host) -> Seat | None:
        free, reservation = self._floor.free_for(attempt.waiting, host)
        if not (blocks := candidate.blocks_on(host, free)):
            attempt.reservation = attempt.reservation or reservation
            return None
        seat = Seat(host, blocks, self._port_on(candidate, host))
        return (
            seat
            if not self._quotas.apply_to(attempt.waiting.owner) or self._allows(attempt, Take.of(seat))
            else None
        )

    def _allows(self, attempt: _Attempt, take: Take) -> bool:
        why = self._quotas.why_not(attempt.waiting, take)
        attempt.over_quota = attempt.over_quota or why
        return why is None

    def _port_on(self, candidate: Candidate, host: Host) -> int | None:
        """Processes share their host's ports. A container has its own, or the whole host."""
        demand = candidate.demand
        if demand.port is None:
            return None
        if demand.port not in (taken := self._floor.ports[host.id]) or candidate.runs_in_container(host):
            return demand.port
        others = range(demand.port + 1, 2**16) if demand.takes_any_port else ()
        return next((port for port in others if port not in taken), _NO_PORT)

    def _count_room(self, candidate: Candidate, seats: Sequence[Seat]) -> int:
        """For how many such replicas."""
        return sum(
            len(self._free[seat.host.id]) // len(seat.blocks)
            if candidate.demand.takes_any_port or candidate.runs_in_container(seat.host)
            else 1
            for seat in seats
        )

    def _coming_seats(self, attempt: _Attempt, candidate: Candidate) -> tuple[Seat, ...]:
        unclaimed = (host for host in self._coming[candidate.fleet.id] if self._free[host.id])
        seats = self._seats_on(attempt, candidate, (it for it in unclaimed if candidate.mismatch(it) is None))
        return tuple(sorted(seats, key=self._floor.preference))

    def _best_whole(
        self, options: Sequence[tuple[Candidate, tuple[Seat, ...]]], demand: Demand
    ) -> tuple[Candidate, tuple[Seat, ...]] | None:
        whole = [
            (candidate, seats[: demand.nodes]) for candidate, seats in options if len(seats) >= demand.nodes
        ]
        return min(whole, key=lambda option: self._floor.preference(option[1][-1]), default=None)

    def _take(self, seats: Sequence[Seat], demand: Demand) -> Sequence[Sequence[VolumeFacts]]:
        for seat in seats:
            self._floor.take(seat)
        mounted = demand.mounts.at(seats[0].host.offer.place, self._volumes) if seats else ()
        for seat, volumes in zip(seats, mounted, strict=False):
            self._volumes |= {volume.name: replace(volume, instance_id=seat.host.id) for volume in volumes}
        return mounted

    def _launch_in(
        self, attempt: _Attempt, candidate: Candidate, seats: tuple[Seat, ...]
    ) -> Launching | None:
        demand, room, offers = candidate.demand, self._room.get(candidate.fleet.id), candidate.offers
        # It cannot hold a host that is another's, nor one that this pass has only just decided on.
        seats = tuple(seat for seat in seats if not seat.host.is_held)
        if (room is not None and room < demand.nodes - len(seats)) or candidate.cheapest is None:
            return None
        places = demand.mounts.places(self._volumes, only_free=True)
        requisition = demand.requisition(places, candidate.disk_kinds, has_hosts=bool(seats))
        if seats or places != candidate.places:
            offers = candidate.offers_for(requisition)
        for match in islice(offers.available(), MAX_OFFERS_WEIGHED) if offers else ():
            expected = replace(match.offer, availability_zone=match.zones[0], reservation=demand.reservation)
            seat = _seat_on_new(candidate, expected, UUID(int=0))
            take = Take(seat.host.gpu_name, len(seat.gpus), match.price)
            if self._allows(attempt, take):
                blocks = None if demand.nodes > 1 else len(seat.blocks)
                bounded = self._within_quota(attempt.waiting, requisition, take)
                return Launching(candidate.fleet, seats, bounded, expected, blocks, {}, *take[:2])
        return None

    def _within_quota(self, waiting: Waiting, requisition: Requisition, take: Take) -> Requisition:
        """So that the offers to which a launch falls through cost no more than the pass has allowed."""
        wanted, resources = requisition.wanted, waiting.demand.resources
        if wanted is not None and (most := self._quotas.most_price(waiting)) is not None:
            wanted = wanted.model_copy(update={"max_price": min(most, wanted.max_price or most)})
        if self._quotas.count_gpus_of(waiting.owner):
            gpu = resources.gpu or DEFAULT_GPU
            count = Range[int](min=gpu.count.min, max=take.gpu_count)
            gpu = gpu.model_copy(update={"count": count, "name": [take.gpu_name] if take.gpu_name else None})
            resources = resources.model_copy(update={"gpu": gpu})
        return requisition.model_copy(update={"wanted": wanted, "resources": resources})

    def _commit(self, candidate: Candidate, launching: Launching) -> Launching:
        """Later replicas may wait for the blocks that this one leaves on its new instance."""
        fleet, demand = candidate.fleet, candidate.demand
        if (room := self._room.get(fleet.id)) is not None:
            self._room[fleet.id] = room - (demand.nodes - len(launching.seats))
        seat = _seat_on_new(candidate, launching.expected, UUID(int=len(self._free)))
        self._free[seat.host.id] = without(seat.host.free_blocks, seat.blocks)
        self._coming[fleet.id].append(seat.host)
        self._take(launching.seats, demand)
        mountable = demand.mounts.mountable(launching.requisition.places, self._volumes)
        self._volumes |= demand.mounts.promised_to(seat.host.id, self._volumes)
        return replace(launching, mountable=mountable)

    def _why_none_now(self, candidates: Sequence[Candidate], waiting: Waiting) -> NoRoom:
        demand = waiting.demand
        if in_use := [volume for name in demand.mounts.names if (volume := self._volumes[name]).instance_id]:
            if any(volume.is_detaching for volume in in_use):
                return NoRoom(f"Volume '{in_use[0].name}' is being detached", Outlook.SOON)
            why = f"Volume '{in_use[0].name}' is in use, on an instance that has no room for this job"
            return NoRoom(why, Outlook.BUSY, JobReason.VOLUME_ERROR)
        reasons = [_why_full(candidates, demand.nodes)] if any(each.hosts for each in candidates) else []
        if demand.port and (
            clashing := [
                it for each in candidates for it in each.hosts if self._has_only_port_taken(each, it)
            ]
        ):
            reasons = [
                f"Port {demand.port} is taken on {clashing[0].name}, which runs it without a container. "
                f"Listen on ${PORT_VARIABLE} to share a host"
            ]
        for candidate in candidates:
            fleet, offers = candidate.fleet, candidate.offers
            if fleet.growth is None or not offers:
                continue
            if candidate.cheapest is None:
                reasons.append(f"No offer can be had now: {offers.why_none}")
            elif waiting.is_paused:
                reasons.append("The last launch failed")
            elif (self._room[fleet.id] or 0) + fleet.growth.leaving >= demand.nodes:
                return NoRoom(f"Fleet {fleet.name} has room once an instance is terminated", Outlook.SOON)
            else:
                reasons.append(f"Fleet {fleet.name} is at its `nodes` maximum")
        return NoRoom(". ".join(dict.fromkeys(reasons)) or "All matching instances are busy", Outlook.BUSY)

    def _has_only_port_taken(self, candidate: Candidate, host: Host) -> bool:
        return self._port_on(candidate, host) == _NO_PORT and bool(
            candidate.blocks_on(host, self._free[host.id])
        )


def _seat_on_new(candidate: Candidate, offer: Offer, stand_in: UUID) -> Seat:
    assert candidate.fleet.growth is not None
    blocks = tuple(range(decide_total_blocks(offer.hardware, candidate.fleet.growth.terms.blocks)))
    host = Host(stand_in, "", -1, "", offer, len(blocks), blocks, runs_images=True, is_held=True)
    return Seat(host, candidate.blocks_on(host, blocks) or blocks)


def _why_full(candidates: Sequence[Candidate], nodes: int) -> str:
    hosts = [host for candidate in candidates for host in candidate.hosts]
    if all(host.trouble for host in hosts):
        return f"No matching instance is usable: {hosts[0].name} {hosts[0].trouble}"
    if nodes > 1:
        return f"No fleet has {nodes} matching instances free"
    return "All matching instances are busy" + (" or unusable" if any(host.trouble for host in hosts) else "")
