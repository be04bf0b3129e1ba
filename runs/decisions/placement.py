"""The scheduling pass: from a queue and a snapshot of the fleets to who goes where."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from uuid import UUID

from fleets.decisions.blocks import decide_total_blocks
from fleets.decisions.capacity import FleetCapacity, Host, imagined_fleet
from fleets.decisions.volumes import VolumeFacts
from runs.decisions.candidates import Candidate, Candidates, Supply, find_candidates
from runs.decisions.demand import PORT_VARIABLE, Demand
from runs.decisions.seats import Decision, Launching, NoRoom, Outlook, Placed, Seat, Shape, Waiting
from runs.statuses import JobReason

_NO_PORT = 0


def decide_placements(queue: Sequence[Waiting], supply: Supply) -> dict[UUID, Decision]:
    """Go through `queue` in order. A replica gets all of its seats or none."""
    board = _Board(supply, queue)
    return {waiting.job_id: board.place(waiting) for waiting in queue}


def decide_rented_seats(fleet: FleetCapacity, host_ids: Sequence[UUID], demand: Demand) -> Decision:
    """Each container was made for its node, with that node's volumes, so there is nothing to choose."""
    hosts = sorted(fleet.hosts, key=lambda host: host_ids.index(host.id))
    if troubled := next((host for host in hosts if host.trouble), None):
        return NoRoom(f"Instance {troubled.name} {troubled.trouble}", Outlook.SOON)
    return Placed(fleet, tuple(Seat(host, host.free_blocks, demand.port) for host in hosts))


class _Board:
    """What is left of the supply as the pass goes on."""

    def __init__(self, supply: Supply, queue: Sequence[Waiting]) -> None:
        self._supply = supply
        self._replicas: defaultdict[UUID, list[Waiting]] = defaultdict(list)  # By run.
        for waiting in queue:
            self._replicas[waiting.run_id or waiting.job_id].append(waiting)
        self._fleet_ids: dict[UUID | None, UUID] = {}  # By run, once this pass has picked one.
        self._ports = defaultdict(set, {known: set(ports) for known, ports in supply.taken_ports.items()})
        self._volumes = dict(supply.volumes)
        growths = {fleet.id: fleet.growth for fleet in supply.fleets if fleet.growth}
        self._room = {known: growth.room for known, growth in growths.items()}
        self._coming = defaultdict(list, {known: list(growth.coming) for known, growth in growths.items()})
        hosts = [host for fleet in supply.fleets for host in (*fleet.hosts, *self._coming[fleet.id])]
        self._free = {host.id: host.free_blocks for host in hosts}
        self._candidates: dict[Shape, Candidates] = {}
        self._blocked: dict[tuple[Shape, bool], NoRoom] = {}  # One refusal stands for all that are alike.

    def place(self, waiting: Waiting) -> Decision:
        if fleet_id := self._fleet_ids.get(waiting.run_id):
            if fleet_id == imagined_fleet().id:
                return NoRoom("Its fleet is being created", Outlook.SOON)
            waiting = replace(waiting, shape=(waiting.shape[0], replace(waiting.shape[1], fleet_id=fleet_id)))
        alike = (waiting.shape, waiting.is_paused)
        decision = self._blocked.get(alike) or self._check_volumes(waiting.demand) or self._find_room(waiting)
        if isinstance(decision, NoRoom) and decision.outlook is not Outlook.STARTING:
            self._blocked[alike] = decision
        if waiting.run_id and not isinstance(decision, NoRoom):
            self._fleet_ids[waiting.run_id] = decision.fleet.id
        return decision

    def _check_volumes(self, demand: Demand) -> NoRoom | None:
        if why := demand.mounts.why_impossible(self._volumes):
            return NoRoom(why, Outlook.HOPELESS, JobReason.VOLUME_ERROR)
        why = demand.mounts.why_not_ready(self._volumes)
        return NoRoom(why, Outlook.SOON) if why else None

    def _candidates_of(self, waiting: Waiting) -> Candidates:
        if waiting.shape not in self._candidates:
            self._candidates[waiting.shape] = find_candidates(waiting.demand, waiting.shape[1], self._supply)
        return self._candidates[waiting.shape]

    def _suiting_all(self, found: Candidates, replicas: Sequence[Waiting]) -> Candidates:
        """The first replica picks the fleet for the run's other groups too."""
        fleets = found.fleets
        for other in {each.shape: each for each in replicas if not self._check_volumes(each.demand)}.values():
            ids = {candidate.fleet.id for candidate in self._candidates_of(other).fleets}
            fleets = tuple(candidate for candidate in fleets if candidate.fleet.id in ids) or fleets
        return replace(found, fleets=fleets)

    def _find_room(self, waiting: Waiting) -> Decision:
        found, demand = self._candidates_of(waiting), waiting.demand
        siblings = self._replicas[waiting.run_id or waiting.job_id]
        if len(siblings) > 1 and len(found.fleets) > 1:
            found = self._suiting_all(found, siblings)
        if not found.fleets:
            return NoRoom(found.why_none, Outlook.NOTHING_FITS)
        ready = [(candidate, self._best_seats(candidate, candidate.hosts)) for candidate in found.fleets]
        replicas = len(siblings)
        roomy = [option for option in ready if replicas > 1 and self._count_room(*option) >= replicas]
        if best := self._best_whole(roomy or ready, demand):
            return Placed(best[0].fleet, best[1], self._take(best[1], demand))
        soon = [(candidate, seats + self._coming_seats(candidate)) for candidate, seats in ready]
        if best := self._best_whole(soon, demand):
            self._take(best[1], demand)
            return NoRoom("An instance that fits is starting", Outlook.STARTING)
        possible = [(option[0], launching) for option in soon if (launching := self._launch_in(*option))]
        if possible and not waiting.is_paused:
            return self._commit(*min(possible, key=lambda pair: (not pair[1].seats, pair[1].expected.price)))
        return self._why_none_now(found.fleets, waiting)

    def _best_seats(self, candidate: Candidate, hosts: Iterable[Host]) -> tuple[Seat, ...]:
        mounts = candidate.demand.mounts
        seats = [
            Seat(host, blocks, port)
            for host in hosts
            if host.trouble is None
            and (blocks := candidate.blocks_on(host, self._free[host.id]))
            and mounts.can_go_to(host.id, host.offer.place, self._volumes)
            and (port := self._port_on(candidate, host)) != _NO_PORT
        ]
        return tuple(sorted(seats, key=self._preference))

    def _port_on(self, candidate: Candidate, host: Host) -> int | None:
        """Processes share their host's ports. A container has its own, or the whole host."""
        demand, taken = candidate.demand, self._ports[host.id]
        if demand.port not in taken or candidate.runs_in_container(host):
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

    def _coming_seats(self, candidate: Candidate) -> tuple[Seat, ...]:
        unclaimed = (host for host in self._coming[candidate.fleet.id] if self._free[host.id])
        return self._best_seats(candidate, (host for host in unclaimed if candidate.mismatch(host) is None))

    def _best_whole(
        self, options: Sequence[tuple[Candidate, tuple[Seat, ...]]], demand: Demand
    ) -> tuple[Candidate, tuple[Seat, ...]] | None:
        whole = [
            (candidate, seats[: demand.nodes]) for candidate, seats in options if len(seats) >= demand.nodes
        ]
        return min(whole, key=lambda option: self._preference(option[1][-1]), default=None)

    def _preference(self, seat: Seat) -> tuple[bool, float, int, int]:
        """The cheapest; then what ties up the fewest GPUs; then the fullest, so whole hosts stay free."""
        return seat.host.is_silent, seat.price, len(seat.gpus), len(self._free[seat.host.id])

    def _take(self, seats: Sequence[Seat], demand: Demand) -> Sequence[Sequence[VolumeFacts]]:
        for seat in seats:
            free = self._free[seat.host.id]
            self._free[seat.host.id] = tuple(block for block in free if block not in seat.blocks)
            self._ports[seat.host.id] |= {seat.port} if seat.port else set()
        mounted = demand.mounts.at(seats[0].host.offer.place, self._volumes) if seats else ()
        for seat, volumes in zip(seats, mounted, strict=False):
            self._volumes |= {volume.name: replace(volume, instance_id=seat.host.id) for volume in volumes}
        return mounted

    def _launch_in(self, candidate: Candidate, seats: tuple[Seat, ...]) -> Launching | None:
        demand, room = candidate.demand, self._room.get(candidate.fleet.id)
        # It cannot hold a host that is another's, nor one that this pass has only just decided on.
        seats = tuple(seat for seat in seats if not seat.host.is_held)
        if (room is not None and room < demand.nodes - len(seats)) or (
            cheapest := candidate.cheapest
        ) is None:
            return None
        places = demand.mounts.places(self._volumes, only_free=True)
        requisition = demand.requisition(places, candidate.disk_kinds, has_hosts=bool(seats))
        if seats or places != candidate.places:
            offers = candidate.offers_for(requisition)
            if offers is None or (cheapest := next(offers.available(), None)) is None:
                return None
        expected = replace(
            cheapest.offer, availability_zone=cheapest.zones[0], reservation=demand.reservation
        )
        return Launching(candidate.fleet, seats, requisition, expected)

    def _commit(self, candidate: Candidate, launching: Launching) -> Launching:
        """Later replicas may wait for the blocks that this one leaves on its new instance."""
        fleet, demand = candidate.fleet, candidate.demand
        assert fleet.growth is not None
        if (room := self._room.get(fleet.id)) is not None:
            self._room[fleet.id] = room - (demand.nodes - len(launching.seats))
        total = decide_total_blocks(launching.expected.hardware, fleet.growth.terms.blocks)
        blocks = tuple(range(total))
        stand_in = UUID(int=len(self._free))
        host = Host(stand_in, "", -1, "", launching.expected, total, blocks, runs_images=True, is_held=True)
        taken = candidate.blocks_on(host, blocks) or blocks
        self._free[host.id] = tuple(block for block in blocks if block not in taken)
        self._coming[fleet.id].append(host)
        self._take(launching.seats, demand)
        mountable = demand.mounts.mountable(launching.requisition.places, self._volumes)
        self._volumes |= demand.mounts.promised_to(host.id, self._volumes)
        return replace(launching, blocks=None if demand.nodes > 1 else len(taken), mountable=mountable)

    def _why_none_now(self, candidates: Sequence[Candidate], waiting: Waiting) -> NoRoom:
        demand = waiting.demand
        if in_use := [volume for name in demand.mounts.names if (volume := self._volumes[name]).instance_id]:
            if any(volume.is_detaching for volume in in_use):
                return NoRoom(f"Volume '{in_use[0].name}' is being detached", Outlook.SOON)
            why = f"Volume '{in_use[0].name}' is in use, on an instance that has no room for this job"
            return NoRoom(why, Outlook.BUSY, JobReason.VOLUME_ERROR)
        reasons = [_why_full(candidates, demand.nodes)] if any(each.hosts for each in candidates) else []
        if clashing := [
            host for each in candidates for host in each.hosts if self._has_only_port_taken(each, host)
        ]:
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


def _why_full(candidates: Sequence[Candidate], nodes: int) -> str:
    hosts = [host for candidate in candidates for host in candidate.hosts]
    if all(host.trouble for host in hosts):
        return f"No matching instance is usable: {hosts[0].name} {hosts[0].trouble}"
    if nodes > 1:
        return f"No fleet has {nodes} matching instances free"
    return "All matching instances are busy" + (" or unusable" if any(host.trouble for host in hosts) else "")
