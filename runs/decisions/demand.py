"""What a replica asks for, and which hosts could ever give it."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from backends.matching import OfferFilter, hardware_mismatch, offer_mismatch
from backends.resources import DEFAULT_CPU_COUNT, DEFAULT_DISK, DEFAULT_MEMORY, Range, ResourcesSpec
from dstackd.core.specs.references import EntityReference
from fleets.decisions.blocks import Blocks
from fleets.decisions.capacity import FleetCapacity, Host
from fleets.specs.profile import InstanceByHostname, InstanceByName, InstanceSelector

MAX_REASONS_SHOWN = 5


class Demand(OfferFilter):
    """Replicas with equal demands fit the same hosts, so a pass judges each shape once."""

    resources: ResourcesSpec
    nodes: int = 1
    fleets: list[EntityReference] | None = None
    instances: list[InstanceSelector] | None = None
    container_fields: list[str] = []  # The fields of the configuration that only a container can honour.

    @property
    def shape(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Asker:
    project_name: str
    may_use_local: bool


@dataclass(frozen=True)
class Candidate:
    """A fleet that could hold the replica if it were empty, with the hosts that would do."""

    fleet: FleetCapacity
    hosts: tuple[Host, ...]
    resources: ResourcesSpec
    whole_hosts: bool

    def blocks_on(self, host: Host, free: Sequence[int]) -> Blocks | None:
        if self.whole_hosts:
            return tuple(free) if len(free) == host.total_blocks else None
        return host.layout.fewest_blocks(self.resources, free)


@dataclass(frozen=True)
class Candidates:
    fleets: tuple[Candidate, ...]
    why_none: str = ""


def find_candidates(demand: Demand, asker: Asker, fleets: Sequence[FleetCapacity]) -> Candidates:
    """Busy and unreachable hosts count: they are worth waiting for."""
    named = [fleet for fleet in fleets if _is_named(demand.fleets, fleet, asker)]
    if not named:
        wanted = ", ".join(map(str, demand.fleets or ()))
        return Candidates(
            (), f"The project has no fleet named {wanted}" if wanted else "The project has no fleet"
        )
    verdicts = [_judge_fleet(demand, asker, fleet) for fleet in named]
    found = [verdict for verdict in verdicts if isinstance(verdict, Candidate)]
    if found:
        return Candidates(tuple([candidate for candidate in found if not candidate.fleet.is_local] or found))
    reasons = [verdict for verdict in verdicts if isinstance(verdict, str)]
    return Candidates((), "No instance fits: " + "; ".join(reasons[:MAX_REASONS_SHOWN]))


def _judge_fleet(demand: Demand, asker: Asker, fleet: FleetCapacity) -> Candidate | str:
    if fleet.is_local and not asker.may_use_local:
        return f"fleet {fleet.name} is only for global admins"
    if demand.nodes > 1 and not fleet.is_cluster:
        return f"fleet {fleet.name} lacks `placement: cluster`, which {demand.nodes} nodes need"
    resources = _without_default_minimums(demand.resources) if fleet.is_local else demand.resources
    hosts: defaultdict[str | None, list[Host]] = defaultdict(list)
    for host in fleet.hosts:
        hosts[_mismatch(demand, resources, asker, fleet, host)].append(host)
    matching = hosts.pop(None, [])
    if len(matching) >= demand.nodes:
        return Candidate(fleet, tuple(matching), resources, whole_hosts=demand.nodes > 1)
    if matching:
        return f"fleet {fleet.name} has only {len(matching)} of the {demand.nodes} matching instances needed"
    reasons = [f"{first.name}{_and_others(len(others))} {why}" for why, (first, *others) in hosts.items()]
    return "; ".join(reasons[:MAX_REASONS_SHOWN]) or f"fleet {fleet.name} has no instance that is set up"


def _mismatch(
    demand: Demand, resources: ResourcesSpec, asker: Asker, fleet: FleetCapacity, host: Host
) -> str | None:
    if demand.instances and not any(_selects(selector, fleet, host, asker) for selector in demand.instances):
        return "is ruled out by `instances`"
    if demand.container_fields and not host.runs_images:
        return f"runs no containers, which `{demand.container_fields[0]}` needs"
    layout = host.layout
    if demand.nodes > 1:
        blocks = layout.all_blocks
    else:
        blocks = layout.fewest_blocks(resources, layout.all_blocks) or layout.all_blocks
    offer = host.offer_of(blocks)
    return offer_mismatch(demand, offer) or hardware_mismatch(resources, offer.hardware)


def _is_named(references: Sequence[EntityReference] | None, fleet: FleetCapacity, asker: Asker) -> bool:
    return not references or any(
        reference.name == fleet.name and reference.project in (None, asker.project_name)
        for reference in references
    )


def _selects(selector: InstanceSelector, fleet: FleetCapacity, host: Host, asker: Asker) -> bool:
    if isinstance(selector, InstanceByName):
        return selector.name.lower() == host.name
    if isinstance(selector, InstanceByHostname):
        return selector.hostname.lower() == host.hostname.lower()
    return selector.instance == host.number and _is_named([selector.fleet], fleet, asker)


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


def _and_others(count: int) -> str:
    return f" (and {count} more)" if count else ""
