import re
from collections.abc import Sequence
from typing import Any

from backends.capabilities import Reservations
from backends.errors import Fatal, Missing, Unsure
from backends.gcp.machine_types import series_of
from backends.gcp.names import NAME, PROJECT, name_in, path_of, region_of
from backends.gcp.project import Project
from backends.protocol import Json, Reservation

_REFERENCE = re.compile(rf"(?:projects/(?P<owner>{PROJECT})/reservations/)?(?P<name>{NAME})")


class GcpReservations(Reservations):
    project: Project

    def find_reservations(self, name: str) -> Sequence[Reservation]:
        if (reference := _REFERENCE.fullmatch(name)) is None:
            return []
        owner = reference["owner"] or self.project.id
        try:
            found = self.project.api.everywhere(
                "Reservations", project=owner, filter=f'name = "{reference["name"]}"'
            )
        except Missing:
            return []
        if found.unseen and not found.items:
            raise Unsure(" ".join(found.unseen.values()))
        # The others go to whichever machine matches first, and cannot be asked for by name.
        usable = (it for it in found.items if it.status == "READY" and it.specific_reservation_required)
        return [_read(owner, it) for it in usable if it.specific_reservation.instance_properties.machine_type]


def consuming(reservation: Reservation, instance: Json) -> Json:
    """The machine, with all in which it must match the reservation."""
    details = reservation.details
    gpus = {name_in(it["accelerator_type"]): it["accelerator_count"] for it in instance["guest_accelerators"]}
    if series_of(reservation.instance_type) == "n1" and gpus != details["gpus"]:
        reserved = ", ".join(f"{count} {kind}" for kind, count in details["gpus"].items()) or "no GPU"
        raise Fatal(f"The machines of {reservation.id} have {reserved}. Ask for that in `resources`.")
    scratch = {"disk_type": f"zones/{reservation.zone}/diskTypes/local-ssd"}
    local_ssds = [
        {
            "type_": "SCRATCH",
            "auto_delete": True,
            "interface": interface,
            "initialize_params": scratch | {"disk_size_gb": size_gb},
        }
        for interface, size_gb in details["local_ssds"]
    ]
    platform = {"min_cpu_platform": details["platform"]} if details["platform"] else {}
    return {
        **instance,
        **platform,
        "disks": [*instance["disks"], *local_ssds],
        "resource_policies": details["policies"],
        "reservation_affinity": {
            "consume_reservation_type": "SPECIFIC_RESERVATION",
            "key": "compute.googleapis.com/reservation-name",
            "values": [reservation.id],
        },
    }


def _read(owner: str, reservation: Any) -> Reservation:
    held, zone = reservation.specific_reservation, name_in(reservation.zone)
    machine = held.instance_properties
    return Reservation(
        id=f"projects/{owner}/reservations/{reservation.name}",
        region=region_of(zone),
        zone=zone,
        instance_type=name_in(machine.machine_type),
        has_room=held.in_use_count < (held.assured_count if "assured_count" in held else held.count),
        details={
            "gpus": {name_in(it.accelerator_type): it.accelerator_count for it in machine.guest_accelerators},
            "local_ssds": [[it.interface or "SCSI", it.disk_size_gb] for it in machine.local_ssds],
            "platform": machine.min_cpu_platform,
            "policies": [path_of(link) for link in reservation.resource_policies.values()],
            "is_bound": reservation.deployment_type == "DENSE",  # As those of calendar mode are.
        },
    )
