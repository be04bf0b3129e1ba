"""Volumes, as zonal persistent disks. A disk's id is its name."""

from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from typing import Any
from uuid import UUID, uuid4

from backends.capabilities import AttachedVolumes, Disk, DiskOrder, DiskState
from backends.errors import Exists, Fatal, Missing, Throttled, Unsure
from backends.gcp import operations
from backends.gcp.failures import failure_of
from backends.gcp.machine_types import kind_of_disk
from backends.gcp.names import is_name, name_in, region_of
from backends.gcp.project import Project
from backends.offers import HOURS_PER_MONTH

DISK_TYPE = "pd-balanced"
DOLLARS_PER_GB_HOUR = 0.12 / HOURS_PER_MONTH  # An estimate: regions differ, and the API has no prices.
_OWN_PREFIX = "dstackd-"
_STATES = {
    "CREATING": DiskState.CREATING,
    "RESTORING": DiskState.CREATING,
    "FAILED": DiskState.FAILED,
    "DELETING": DiskState.LEAVING,
}


class GcpVolumes(AttachedVolumes):
    project: Project

    def volume_zones(self, region: str) -> Sequence[str]:
        return self.project.zones(region)

    def create_volume(self, order: DiskOrder) -> Disk:
        api, name = self.project.api, _name_for(order.token)
        wanted = {
            "name": name,
            "description": order.name,
            "size_gb": order.size_gb,
            "type_": f"zones/{order.zone}/diskTypes/{DISK_TYPE}",
            "labels": self.project.labels(order.token, order.tags),
        }
        with suppress(Exists):
            operation = api.change(
                "Disks", "insert", zone=order.zone, request_id=str(order.token), disk_resource=wanted
            )
            if failure := failure_of(operations.when_done(api, operation)):
                # Every repeat of this order would get the same operation, so none can help.
                raise Fatal(str(failure)) if isinstance(failure, Throttled | Unsure) else failure
        if (found := self._get(order.zone, name)) is None:
            raise Fatal(f"The disk {name} was made, and has been deleted since.")
        return _read(found, ())

    def find_volume(
        self, region: str, *, disk_id: str | None = None, token: UUID | None = None
    ) -> Disk | None:
        name = _name_for(token) if token else disk_id or ""
        if not is_name(name):
            return None
        zones = self.project.zones(region)
        holding = [zone for zone in zones if self._get(zone, name) is not None]
        if len(holding) > 1:
            raise Fatal(
                f"{' and '.join(holding)} each have a disk {name}. Use a disk with a name of its own."
            )
        if not holding:
            return self._find_unfinished(zones, name) if name.startswith(_OWN_PREFIX) else None
        # In this order, a move that ends between the two calls shows in one of them.
        moves = self._moves(holding[0], name)
        found = self._get(holding[0], name)
        return None if found is None else _read(found, moves)

    def delete_volume(self, disk: Disk) -> None:
        api = self.project.api
        if (found := self._get(disk.zone, disk.id)) is None:
            return
        if not self.project.owns(found):
            raise Fatal(f"The disk {disk.id} lacks this server's label, so it stays. Delete it in GCP.")
        earlier = operations.latest(operations.history(api, disk.zone, f"disks/{disk.id}"), "delete")
        with suppress(Missing):
            operations.insist(earlier, lambda: api.change("Disks", "delete", zone=disk.zone, disk=disk.id))

    def attach_volume(self, disk: Disk, machine_id: str) -> None:
        api = self.project.api
        last, is_attached = self._standing(disk, machine_id)
        if last is not None and not operations.is_done(last):
            if last.operation_type != "attachDisk":
                raise Throttled(f"The disk {disk.id} is still being detached.")
            operations.finish(api, last)
        elif not is_attached:
            source = f"projects/{self.project.id}/zones/{disk.zone}/disks/{disk.id}"
            attached = {"source": source, "device_name": disk.id, "auto_delete": False}
            operations.finish(
                api, self._move("attach_disk", disk, machine_id, attached_disk_resource=attached)
            )

    def detach_volume(self, disk: Disk, machine_id: str, *, force: bool) -> None:
        last, is_attached = self._standing(disk, machine_id)
        if last is not None and last.operation_type == "attachDisk":
            if not operations.is_done(last):
                raise Throttled(f"The disk {disk.id} is still being attached.")
            last = None
        if is_attached:
            with suppress(Missing):
                operations.insist(
                    last, lambda: self._move("detach_disk", disk, machine_id, device_name=disk.id)
                )

    def _get(self, zone: str, name: str) -> Any | None:
        return self.project.api.get("Disks", zone=zone, disk=name)

    def _find_unfinished(self, zones: Sequence[str], name: str) -> Disk | None:
        for zone in zones:
            insert = operations.latest(operations.history(self.project.api, zone, f"disks/{name}"), "insert")
            if insert is None:
                continue
            if not operations.is_done(insert):
                return Disk(name, region_of(zone), zone, 0, DiskState.CREATING, kind=DISK_TYPE)
            if (found := self._get(zone, name)) is not None:  # It has finished just now.
                return _read(found, ())
        return None

    def _move(self, method: str, disk: Disk, machine_id: str, **request: Any) -> Any:
        """Its operation names only the machine, so the request's id starts with the disk's mark."""
        mark = _mark_of(disk.id)
        request_id = mark + str(uuid4())[len(mark) :]
        return self.project.api.change(
            "Instances", method, zone=disk.zone, instance=machine_id, request_id=request_id, **request
        )

    def _moves(self, zone: str, name: str) -> list[Any]:
        return operations.matching(self.project.api, zone, f'clientOperationId eq "{_mark_of(name)}.*"')

    def _standing(self, disk: Disk, machine_id: str) -> tuple[Any | None, bool]:
        """The last move to or from the machine, and whether the disk is attached to it."""
        moves = [it for it in self._moves(disk.zone, disk.id) if name_in(it.target_link) == machine_id]
        found = self._get(disk.zone, disk.id)
        return moves[-1] if moves else None, found is not None and machine_id in map(name_in, found.users)


def hourly_price(disk: Any) -> float | None:
    return disk.size_gb * DOLLARS_PER_GB_HOUR if name_in(disk.type_) == DISK_TYPE else None


def _name_for(token: UUID) -> str:
    return f"{_OWN_PREFIX}{token.hex}"


def _mark_of(name: str) -> str:
    """The first two groups of a UUID."""
    digest = sha256(name.encode()).hexdigest()
    return f"{digest[:8]}-{digest[8:12]}"


def _read(disk: Any, moves: Sequence[Any]) -> Disk:
    zone = name_in(disk.zone)
    devices: dict[str, Sequence[str]] = {
        name_in(user): [f"/dev/disk/by-id/google-{disk.name}"] for user in disk.users
    }
    devices |= {name_in(it.target_link): [] for it in moves if not operations.is_done(it)}
    state = _STATES.get(disk.status, DiskState.READY)
    trouble = failure_of(moves[-1]) if moves else None
    message = "GCP could not create the disk." if state is DiskState.FAILED else str(trouble or "")
    price, kind = hourly_price(disk), kind_of_disk(name_in(disk.type_))
    return Disk(disk.name, region_of(zone), zone, disk.size_gb, state, price, message, devices, kind)
