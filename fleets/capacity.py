"""Loads projects' machines as the plain values that placement decides on."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast
from uuid import UUID

from django.db.models import OuterRef, Q, QuerySet, Subquery

from dstackd.core.column_texts import Joined, as_text
from dstackd.core.prepared import prepared
from dstackd.core.recall import Recall
from fleets.decisions.blocks import decide_total_blocks
from fleets.decisions.capacity import DETACHING, FleetCapacity, Growth, Host
from fleets.instances import is_container
from fleets.models import Allocation, BlockClaim, Fleet, FleetKind, Instance
from fleets.models.gateways import Upstream
from fleets.sharing import load_loans
from fleets.statuses import READY_STATUSES, FleetStatus, InstanceStatus
from fleets.volumes.claims import detaching_instance_ids

_COLUMNS = (
    *("name", "number", "hostname", "internal_address", "user", "runs_containers"),
    *("status", "termination_reason", "held_for", "held_blocks", "total_blocks", "requested_blocks"),
    *("silent_for", "unreachable", "health", "cordoned_at", "cordon_reason", "has_drain", "awaits_split"),
)
_ID_COLUMNS = ("id", "fleet_id")
_JSON_COLUMNS = ("offer_data", "problems")

_Row = Any  # A named tuple of those columns, and the blocks that are taken.


class _Member(NamedTuple):
    instance: Instance  # For reading only: it is shared, and has only those columns.
    host: Host | None  # If any job may have it.


def load_capacity(project_id: UUID) -> list[FleetCapacity]:
    return load_capacities([project_id])[project_id]


def load_capacities(project_ids: Collection[UUID]) -> dict[UUID, list[FleetCapacity]]:
    """Each project's own fleets, then those that it imports. All who share a fleet get the same `hosts`."""
    loans = [loan for loan in load_loans() if any(map(loan.is_to, project_ids))]
    owned = _load_fleets(project_ids, {loan.fleet_id for loan in loans})
    capacities: dict[UUID, dict[UUID, FleetCapacity]] = {project_id: {} for project_id in project_ids}
    for owner_id, fleet in owned:
        if owner_id in capacities:
            capacities[owner_id][fleet.id] = fleet
    by_id = {fleet.id: fleet for _, fleet in owned}
    lasting = (loan for loan in loans if loan.fleet_id in by_id)  # A fleet may have been deleted since.
    for loan in sorted(lasting, key=lambda loan: (loan.lender_name, by_id[loan.fleet_id].name)):
        lent = _as_lent(by_id[loan.fleet_id], loan.lender_name)
        for project_id in filter(loan.is_to, project_ids):
            capacities[project_id][lent.id] = lent
    return {project_id: list(fleets.values()) for project_id, fleets in capacities.items()}


def load_held(fleet: Fleet, instance_ids: Collection[UUID]) -> FleetCapacity:
    """A fleet as its holder sees it: nothing but these instances, which must be idle."""
    rows = _as_rows(Instance.objects.filter(id__in=instance_ids))
    return _as_capacity(fleet, [_as_host(_read_instance(row), ()) for row in rows], None)


def as_coming_host(instance: Instance) -> Host:
    """It must have an offer. The blocks that it is held for count as taken."""
    host = _as_host(instance, ())
    held = (instance.held_blocks or host.total_blocks) if instance.held_for else 0
    return replace(host, free_blocks=host.free_blocks[held:])


def taken_blocks(claims: QuerySet[BlockClaim]) -> defaultdict[UUID, set[int]]:
    return _by_instance(_joined_blocks(claims))


def taken_blocks_on(instance_ids: Collection[UUID]) -> defaultdict[UUID, set[int]]:
    return _by_instance(_blocks_on(instance_ids))


@prepared
def _blocks_on(instance_ids: Collection[UUID]) -> QuerySet[BlockClaim, tuple[UUID, str]]:
    return _joined_blocks(BlockClaim.objects.filter(instance__in=instance_ids))


def _joined_blocks(claims: QuerySet[BlockClaim]) -> QuerySet[BlockClaim, tuple[UUID, str]]:
    return claims.values_list("instance_id").annotate(blocks=Joined("block"))


def _by_instance(rows: Iterable[tuple[UUID, str]]) -> defaultdict[UUID, set[int]]:
    return defaultdict(set, {instance_id: _read_blocks(blocks) for instance_id, blocks in rows})


def _read_blocks(joined: str | None) -> set[int]:
    return set(map(int, (joined or "").split()))


def load_taken_ports(*project_ids: UUID) -> dict[UUID, set[int]]:
    """By instance: those of the services that share its network, and those that a gateway may still reach."""
    imported_ids = {loan.fleet_id for loan in load_loans() if any(map(loan.is_to, project_ids))}
    serving = Allocation.objects.filter(
        Q(instance__project__in=project_ids) | Q(instance__fleet__in=imported_ids),
        is_on_host_network=True,
        port__isnull=False,
    )
    held = serving.filter(released_at=None).values_list("instance_id", "port")
    reachable = serving.filter(id__in=Upstream.objects.values("pk")).values_list("instance_id", "port")
    taken: defaultdict[UUID, set[int]] = defaultdict(set)
    for instance_id, port in held.union(reachable):
        taken[instance_id].add(cast(int, port))
    return taken


@prepared
def _fleets_in(project_ids: Collection[UUID], imported_ids: Collection[UUID]) -> QuerySet[Fleet]:
    active = Fleet.objects.listed().filter(status=FleetStatus.ACTIVE).order_by("name")
    return active.filter(Q(project__in=project_ids) | Q(id__in=imported_ids))


@prepared
def _rows_in(fleet_ids: Collection[UUID], cloud_ids: Collection[UUID]) -> QuerySet[Instance, _Row]:
    matter = Q(status__in=READY_STATUSES) | Q(fleet__in=cloud_ids)
    return _as_rows(Instance.objects.existing().filter(matter, fleet__in=fleet_ids))


def _load_fleets(
    project_ids: Collection[UUID], imported_ids: Collection[UUID]
) -> list[tuple[UUID, FleetCapacity]]:
    """As their owners see them, each after its owner's id."""
    if not (fleets := _fleets_in(project_ids, imported_ids)):
        return []
    fleet_ids = {fleet.id for fleet in fleets}
    cloud_ids = {fleet.id for fleet in fleets if fleet.kind == FleetKind.CLOUD}
    detaching = detaching_instance_ids(*project_ids) if cloud_ids else set()
    rows = _rows_in(fleet_ids, cloud_ids)
    states = ((row, bool(detaching) and UUID(row.id_text) in detaching) for row in rows)
    members: defaultdict[UUID, list[_Member]] = defaultdict(list)
    for member in _members.values(frozenset(project_ids), states):
        members[member.instance.fleet_id].append(member)
    capacities = []
    for fleet in fleets:
        hosts = [it.host for it in members[fleet.id] if it.host]
        growth = _growth(fleet, [it.instance for it in members[fleet.id]]) if fleet.id in cloud_ids else None
        capacities.append((fleet.project_id, _as_capacity(fleet, hosts, growth)))
    return capacities


def _as_lent(fleet: FleetCapacity, lender: str) -> FleetCapacity:
    """The lender's secrets are not the borrower's to see, nor the borrower's the lender's to ask for."""
    env = {name: value for name, value in fleet.env.items() if "${{" not in value}
    return replace(fleet, lender=lender, env=env)


def _as_rows(instances: QuerySet[Instance]) -> QuerySet[Instance, _Row]:
    texts = {f"{name}_text": as_text(name) for name in (*_ID_COLUMNS, *_JSON_COLUMNS)}
    claims: Any = _joined_blocks(BlockClaim.objects.filter(instance=OuterRef("id")))
    rows = instances.annotate(**texts, taken=Subquery(claims.values("blocks")))
    return rows.order_by("number").values_list(*_COLUMNS, *texts, "taken", named=True)


def _read_instance(row: _Row) -> Instance:
    ids = {name: UUID(getattr(row, f"{name}_text")) for name in _ID_COLUMNS}
    documents = {name: json.loads(getattr(row, f"{name}_text") or "null") for name in _JSON_COLUMNS}
    return Instance(**{name: getattr(row, name) for name in _COLUMNS}, **ids, **documents)


def _read_member(state: tuple[_Row, bool]) -> _Member:
    row, is_detaching = state
    instance, taken = _read_instance(row), _read_blocks(row.taken)
    is_open = row.status in READY_STATUSES and row.held_for is None and not is_container(instance)
    return _Member(instance, _as_host(instance, taken, is_detaching=is_detaching) if is_open else None)


_members = Recall(_read_member)


def _as_capacity(fleet: Fleet, hosts: Sequence[Host], growth: Growth | None) -> FleetCapacity:
    return FleetCapacity(
        fleet.id,
        fleet.name,
        tuple(hosts),
        is_local=fleet.kind == FleetKind.LOCAL,
        is_cluster=fleet.is_cluster,
        env=fleet.spec["configuration"].get("env") or {},
        growth=growth,
        is_autocreated=fleet.is_autocreated,
    )


def _growth(fleet: Fleet, members: Sequence[Instance]) -> Growth:
    serving = [row for row in members if not row.termination_reason]
    hosts = [row for row in serving if not is_container(row)]  # A container is its one job's affair.
    launched = (row.offer for row in hosts if fleet.is_cluster and row.status != InstanceStatus.PENDING)
    anchor = next(launched, None)
    coming = [row for row in hosts if row.offer_data and (row.held_for or row.status not in READY_STATUSES)]
    most = fleet.terms.nodes.max
    return Growth(
        fleet.terms,
        room=None if most is None else max(most - len(members), 0),
        leaving=len(members) - len(serving),
        place=anchor.place if anchor else None,
        coming=tuple(map(as_coming_host, coming)),
    )


def _as_host(instance: Instance, taken: Collection[int], *, is_detaching: bool = False) -> Host:
    offer = instance.offer
    assert offer is not None
    total = instance.total_blocks or decide_total_blocks(offer.hardware, instance.requested_blocks)
    return Host(
        id=instance.id,
        name=instance.name,
        number=instance.number,
        hostname=instance.hostname,
        offer=offer,
        total_blocks=total,
        free_blocks=tuple(block for block in range(total) if block not in taken),
        internal_address=instance.internal_address,
        user=instance.user,
        trouble=instance.trouble or (DETACHING if is_detaching else None),
        runs_images=instance.runs_containers or offer.is_container or instance.status not in READY_STATUSES,
        is_silent=instance.silent_for is not None,
        is_held=instance.held_for is not None,
    )
