"""The instances whose label is this server's."""

from collections.abc import Callable
from functools import partial
from uuid import UUID

from backends.protocol import Inventory, Json, Resource, ResourceKind
from backends.vastai.api import VastApi, patiently
from backends.vastai.names import region_of
from backends.vastai.states import is_stopped


def take_inventory(api: VastApi, token_in: Callable[[str], UUID | None]) -> Inventory:
    tokens = ((row, token_in(row.get("label") or "")) for row in api.instances())
    return Inventory([_machine(row, token) for row, token in tokens if token])


def remove(api: VastApi, resource: Resource) -> None:
    patiently(partial(api.destroy, resource.id))


def _machine(row: Json, token: UUID) -> Resource:
    return Resource(
        ResourceKind.MACHINE,
        str(row["id"]),
        region_of(row),
        None,
        token,
        spot=bool(row.get("is_bid")),
        is_stopped=is_stopped(row),
        price=row.get("storage_total_cost" if is_stopped(row) else "dph_total"),
    )
