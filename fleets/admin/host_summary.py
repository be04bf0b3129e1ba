"""How hosts are doing: each one's state and trouble, and a fleet's totals."""

from collections.abc import Sequence

from django.db.models import Count, QuerySet

from dstackd.core.admin.cells import Tone, badge, tone_of
from dstackd.core.admin.sections import Section, Table, Tile, Tiles, link
from fleets.admin.hardware import hourly
from fleets.models import Instance
from fleets.statuses import Health, InstanceStatus

MAX_LISTED = 50

_COLUMNS = (
    *("name", "number", "hostname", "status", "status_message", "unreachable", "health", "problems"),
    *("offer_data", "total_blocks", "requested_blocks", "awaits_split", "held_for", "termination_reason"),
    *("cordoned_at", "cordon_reason", "has_drain"),
)


def state_of(instance: Instance) -> tuple[str, Tone]:
    """Its status, unless something else matters more."""
    if instance.status != InstanceStatus.TERMINATED:
        if instance.unreachable:
            return "unreachable", "bad"
        if instance.health == Health.FAILURE:
            return "unhealthy", "bad"
        if instance.cordon_state:
            return instance.cordon_state, "waiting"
    return instance.status, tone_of(instance.status)


def trouble_of(instance: Instance) -> str:
    if instance.status == InstanceStatus.TERMINATED:
        return instance.status_message
    waiting = "Its GPUs have changed, so it must become idle first." if instance.awaits_split else ""
    return " ".join(
        filter(None, [instance.cordon_notice, instance.status_message, *instance.problems, waiting])
    )


def load_hosts(instances: QuerySet[Instance], most: int | None = None) -> list[Instance]:
    return list(instances.only("fleet_id", *_COLUMNS).order_by("number")[:most])


def load_troubled(instances: QuerySet[Instance]) -> list[Instance]:
    suspects = instances.exclude(
        unreachable=False, status_message="", problems=[], awaits_split=False, cordoned_at=None
    )
    return list(filter(_is_troubled, load_hosts(suspects)))


def summary_tiles(instances: QuerySet[Instance], troubled: int) -> Section:
    live = instances.filter(termination_reason="").order_by()
    alike = live.values_list("status", "total_blocks", "offer_data").annotate(Count("id"))
    hosts = busy = blocks = gpus = price = 0
    for status, total_blocks, offer, count in alike:
        hosts += count
        busy += count * (status == InstanceStatus.BUSY)
        blocks += count * (total_blocks or 0)
        if offer:
            gpus += count * len(offer["hardware"]["gpus"])
            price += count * offer["price"]
    return Tiles(
        [
            Tile("Hosts", hosts, f"{busy} busy"),
            Tile("GPUs", gpus),
            Tile("Blocks", blocks),
            Tile("Price", hourly(price), "an hour"),
            Tile("Hosts with problems", troubled, tone="bad" if troubled else "good"),
        ]
    )


def problems_table(troubled: Sequence[Instance]) -> Section:
    rows = [
        (link(Instance, it.id, it.name), it.hostname or "-", badge(*state_of(it)), trouble_of(it) or "-")
        for it in troubled[:MAX_LISTED]
    ]
    return Table(
        "Health and errors", ("instance", "host", "status", "problem"), rows, if_empty="No problems."
    )


def _is_troubled(instance: Instance) -> bool:
    is_booting = instance.status == InstanceStatus.PROVISIONING  # No machine answers while it does.
    return instance.unreachable or (not is_booting and bool(trouble_of(instance)))
