"""A change to GCP answers with an operation, which may fail later."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any
from uuid import UUID

from backends.errors import Throttled, Unsure
from backends.gcp.api import Api
from backends.gcp.failures import failure_of
from backends.gcp.names import name_in
from backends.protocol import Json


def is_done(operation: Any) -> bool:
    return bool(operation.status.name == "DONE")


def raise_if_failed(operation: Any) -> None:
    if failure := failure_of(operation):
        raise failure


def finish(api: Api, operation: Any, **project: Any) -> None:
    raise_if_failed(when_done(api, operation, **project))


def when_done(api: Api, operation: Any, **project: Any) -> Any:
    """For those that take seconds. Raises `Throttled` if it outlasts one call."""
    if not is_done(operation):
        place: Json
        if operation.zone:
            service, place = "ZoneOperations", {"zone": name_in(operation.zone)}
        elif operation.region:
            service, place = "RegionOperations", {"region": name_in(operation.region)}
        else:
            service, place = "GlobalOperations", {}
        with suppress(Unsure):
            operation = api.call(service, "wait", operation=operation.name, **place, **project)
    if not is_done(operation):
        raise Throttled(f"GCP is still busy with {name_in(operation.target_link)}.")
    return operation


def by_request(api: Api, zone: str, request_id: UUID) -> Any | None:
    return next(iter(matching(api, zone, f'clientOperationId = "{request_id}"')), None)


def history(api: Api, zone: str, path: str) -> list[Any]:
    """The operations on one resource, such as `disks/NAME`. The pattern must match the whole link."""
    return matching(api, zone, f'targetLink eq ".*/{path}"')


def matching(api: Api, zone: str, condition: str) -> list[Any]:
    """Oldest first. GCP cannot both filter and sort, and its times are not in UTC."""
    found = api.every("ZoneOperations", zone=zone, filter=condition)
    return sorted(found, key=lambda operation: datetime.fromisoformat(operation.insert_time))


def latest(operations: Sequence[Any], kind: str) -> Any | None:
    return next((it for it in reversed(operations) if it.operation_type == kind), None)


def insist(earlier: Any | None, ask: Callable[[], Any]) -> None:
    """Ask for a change, unless the earlier try is under way. If that one failed, ask again and say why."""
    if earlier is None or is_done(earlier):
        raise_if_failed(ask())
        if earlier is not None:
            raise_if_failed(earlier)
