"""Which fleets, hosts and cloud offers could ever give a replica what it asks for."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from uuid import UUID

from backends.market import Market, Match, Matches, Wish
from backends.matching import MIB_PER_GB, hardware_mismatch, offer_mismatch
from backends.offers import Place
from backends.resources import DEFAULT_CPU_COUNT, DEFAULT_DISK, DEFAULT_MEMORY, Range, ResourcesSpec
from dstackd.core.specs.references import EntityReference
from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import FleetCapacity, Host, imagined_fleet
from fleets.decisions.requisitions import Requisition
from fleets.specs.profile import InstanceByHostname, InstanceByName, InstanceSelector
from runs.decisions.demand import Asker, Demand
from runs.decisions.mounts import Volumes
from runs.decisions.seats import Seat

MAX_REASONS_SHOWN = 5


@dataclass(frozen=True)
class Supply:
    """All that a project could give."""

    fleets: Sequence[FleetCapacity]
    market: Market = field(default_factory=Market)
    volumes: Volumes = field(default_factory=dict)
    may_create_fleets: bool = False
    taken_ports: Mapping[UUID, Collection[int]] = field(default_factory=dict)  # By host.


@dataclass(frozen=True)
class Candidate:
    """A fleet, as one demand sees it."""

    fleet: FleetCapacity
    demand: Demand
    asker: Asker
    market: Market
    places: list[list[Place]]  # Of its volumes.
    disk_kinds: list[list[str]]
    # A large fleet has few kinds of host, so each is judged once.
    _mismatches: dict[object, str | None] = field(default_factory=dict, init=False, compare=False)
    _fits: dict[object, Blocks | None] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def hosts(self) -> list[Host]:
        """Those that would do if they were empty."""
        return self._verdicts[None]

    @cached_property
    def sample_seats(self) -> list[Seat]:
        """What it would take of an empty host of each kind."""
        samples = {host.kind: host for host in self.hosts}.values()
        return [Seat(host, self.blocks_on(host, host.layout.all_blocks) or ()) for host in samples]

    @cached_property
    def offers(self) -> Matches | None:
        """None if the fleet launches nothing for it."""
        return self.offers_for(self.demand.requisition(self.places, self.disk_kinds))

    @cached_property
    def cheapest(self) -> Match | None:
        return None if self.offers is None else next(self.offers.available(), None)

    def offers_for(self, requisition: Requisition) -> Matches | None:
        growth, demand = self.fleet.growth, self.demand
        if growth is None or self._is_anothers or not demand.may_launch or self._is_too_small:
            return None
        return self.market.search(growth.terms.wish(requisition, near=growth.place))

    def blocks_on(self, host: Host, free: Sequence[int]) -> Blocks | None:
        if self.demand.nodes > 1:
            return tuple(free) if len(free) == host.total_blocks else None
        if (key := (self._alike(host), tuple(free))) not in self._fits:
            self._fits[key] = host.layout.fewest_blocks(self._resources, free)
        return self._fits[key]

    def runs_in_container(self, host: Host) -> bool:
        return self.fleet.runs_in_container(host, needs_container=bool(self.demand.container_fields))

    def mismatch(self, host: Host) -> str | None:
        selectors = self.demand.instances
        if selectors and not any(self._selects(selector, host) for selector in selectors):
            return "is ruled out by `instances`"
        if (key := self._alike(host)) not in self._mismatches:
            self._mismatches[key] = self._mismatch_of_its_kind(host)
        return self._mismatches[key]

    def _alike(self, host: Host) -> object:
        return host.kind if host.offer.hardware.disk_mib >= self._least_disk_mib else host.offer

    @cached_property
    def _least_disk_mib(self) -> float:
        disk = self._resources.disk
        return (disk.size.min or 0) * MIB_PER_GB if disk else 0

    def _mismatch_of_its_kind(self, host: Host) -> str | None:
        demand, layout = self.demand, host.layout
        if any(host.offer.place not in places for places in self.places):
            return "is not in the zone of the `volumes`"
        if not all(any(map(host.offer.takes_disk, kinds)) for kinds in self.disk_kinds):
            return "cannot attach that kind of `volumes`"
        if demand.container_fields and not host.runs_images:
            return f"runs no containers, which `{demand.container_fields[0]}` needs"
        offer = host.offer_of(self.blocks_on(host, layout.all_blocks) or layout.all_blocks)
        return offer_mismatch(demand, offer) or hardware_mismatch(self._resources, offer.hardware)

    def why_not(self) -> str | None:
        """Why the fleet could not hold the replica even if it were empty."""
        fleet, nodes = self.fleet, self.demand.nodes
        if fleet.is_local and not self.asker.may_use_local:
            return f"fleet {fleet.label} is only for global admins"
        if nodes > 1 and not fleet.is_cluster:
            return f"fleet {fleet.label} lacks `placement: cluster`, which {nodes} nodes need"
        coming = fleet.growth.coming if fleet.growth else ()
        if len(self.hosts) >= nodes or self.offers:
            return None
        if (matching := len(self.hosts) + sum(self.mismatch(host) is None for host in coming)) >= nodes:
            return None
        if matching:
            reasons = [f"fleet {fleet.label} has only {matching} of the {nodes} matching instances needed"]
        else:
            unfit = ((why, hosts) for why, hosts in self._verdicts.items() if why)
            reasons = [f"{first.name}{and_others(len(others))} {why}" for why, (first, *others) in unfit]
        reasons = [*reasons[:MAX_REASONS_SHOWN], *filter(None, [self._why_no_offers()])]
        return "; ".join(reasons) or f"fleet {fleet.label} has no instance that is set up"

    def _why_no_offers(self) -> str | None:
        if self.fleet.growth is None or self._is_anothers:
            return None
        if self.offers is not None:
            why = self.offers.why_none
        elif self._is_too_small:
            why = f"its `nodes` allows fewer than {self.demand.nodes}"
        else:
            why = "`instances` or `creation_policy: reuse` forbids it"
        who = "a new fleet" if self.fleet.is_imagined else f"fleet {self.fleet.name}"
        return f"{who} can launch none, as {why}"

    @property
    def _is_anothers(self) -> bool:
        return self.fleet.is_autocreated and self.asker.fleet_id is None

    @property
    def _is_too_small(self) -> bool:
        most = self.fleet.growth.terms.nodes.max if self.fleet.growth else None
        return most is not None and most < self.demand.nodes

    @cached_property
    def _resources(self) -> ResourcesSpec:
        resources = self.demand.resources
        return _without_default_minimums(resources) if self.fleet.is_local else resources

    @cached_property
    def _verdicts(self) -> defaultdict[str | None, list[Host]]:
        hosts: defaultdict[str | None, list[Host]] = defaultdict(list)
        for alike in self.fleet.kinds:
            if self.demand.instances or alike[0].offer.hardware.disk_mib < self._least_disk_mib:
                for host in alike:
                    hosts[self.mismatch(host)].append(host)
            else:
                hosts[self.mismatch(alike[0])] += alike
        for same_verdict in hosts.values():
            same_verdict.sort(key=attrgetter("number"))
        return hosts

    def _selects(self, selector: InstanceSelector, host: Host) -> bool:
        if isinstance(selector, InstanceByName):
            return selector.name.lower() == host.name
        if isinstance(selector, InstanceByHostname):
            return selector.hostname.lower() == host.hostname.lower()
        return selector.instance == host.number and _is_named([selector.fleet], self.fleet, self.asker)


@dataclass(frozen=True)
class Candidates:
    fleets: tuple[Candidate, ...]
    why_none: str = ""


def find_candidates(demand: Demand, asker: Asker, supply: Supply) -> Candidates:
    """Busy and unreachable hosts count, and offers that are sold out: they are worth waiting for."""
    if why := demand.mounts.why_impossible(supply.volumes) or demand.mounts.why_not_ready(supply.volumes):
        return Candidates((), why)
    places, disk_kinds = demand.mounts.places(supply.volumes), demand.mounts.disk_kinds(supply.volumes)
    if asker.fleet_id and all(fleet.id != asker.fleet_id for fleet in supply.fleets):
        asker = asker._replace(fleet_id=None)  # Its other replicas are on a fleet that is no longer shared.

    def judge(fleet: FleetCapacity) -> tuple[Candidate, str | None]:
        candidate = Candidate(fleet, demand, asker, supply.market, places, disk_kinds)
        return candidate, candidate.why_not()

    allowed = (fleet for fleet in supply.fleets if asker.fleet_id in (None, fleet.id))
    verdicts = [judge(fleet) for fleet in allowed if _is_named(demand.fleets, fleet, asker)]
    has_own = asker.fleet_id or any(
        why is None and not candidate.fleet.is_autocreated for candidate, why in verdicts
    )
    if supply.may_create_fleets and demand.may_launch and not demand.fleets and not has_own:
        verdicts.append(judge(imagined_fleet()))
    if not verdicts:
        wanted = ", ".join(map(str, demand.fleets or ()))
        return Candidates(
            (), f"The project has no fleet named {wanted}" if wanted else "The project has no fleet"
        )
    if found := [candidate for candidate, why in verdicts if why is None]:
        return Candidates(tuple([candidate for candidate in found if not candidate.fleet.is_local] or found))
    reasons = [why for _, why in verdicts if why]
    return Candidates((), "No instance fits: " + "; ".join(reasons[:MAX_REASONS_SHOWN]))


def wishes_of(demand: Demand, fleets: Sequence[FleetCapacity]) -> list[Wish]:
    """What to ask live backends for: what each cloud fleet would launch, or a new one if there is none."""
    if not demand.may_launch:
        return []
    names = {reference.name for reference in demand.fleets or ()}
    own = [it for it in fleets if it.growth and (it.name in names if names else not it.is_autocreated)]
    growths = (fleet.growth for fleet in own or ([] if names else [imagined_fleet()]))
    return [growth.terms.wish(demand.requisition([], [])) for growth in growths if growth]


def _is_named(references: Sequence[EntityReference] | None, fleet: FleetCapacity, asker: Asker) -> bool:
    owner = fleet.lender or asker.project_name
    return not references or any(
        (reference.project or asker.project_name, reference.name) == (owner, fleet.name)
        for reference in references
    )


def _without_default_minimums(resources: ResourcesSpec) -> ResourcesSpec:
    """Lets a file without `resources` run on a laptop. The client fills these in, as if asked for."""
    relaxed: dict[str, object] = {}
    if resources.cpu.count == DEFAULT_CPU_COUNT:
        relaxed["cpu"] = resources.cpu.model_copy(update={"count": Range[int](min=1)})
    if resources.memory == DEFAULT_MEMORY:
        relaxed["memory"] = Range[float](min=0)
    if resources.disk == DEFAULT_DISK:
        relaxed["disk"] = None
    return resources.model_copy(update=relaxed)


def and_others(count: int) -> str:
    return f" (and {count} more)" if count else ""
