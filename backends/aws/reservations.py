"""Capacity Reservations and Capacity Blocks."""

import re

from backends.aws.api import Api
from backends.aws.failures import ignoring
from backends.aws.regions import used_regions
from backends.protocol import Json, Reservation
from backends.side_by_side import ask_each


def find_reservations(api: Api, name: str) -> list[Reservation]:
    if not re.fullmatch(r"cr-[0-9a-f]{8,32}", reservation_id := name.strip().lower()):
        return []
    answers = ask_each(used_regions(api), lambda region: _find_in(api, region, reservation_id))
    found = [reservation for in_region in answers.results.values() for reservation in in_region]
    if not found:  # It may be in a region that did not answer.
        answers.require_all()
    return found


def _find_in(api: Api, region: str, reservation_id: str) -> list[Reservation]:
    with ignoring("InvalidCapacityReservationId.NotFound", "InvalidCapacityReservationId.Malformed"):
        found = api.items(
            region,
            "ec2:DescribeCapacityReservations",
            "CapacityReservations",
            CapacityReservationIds=[reservation_id],
        )
        return [_to_reservation(it, region) for it in found if it["State"] == "active"]
    return []


def _to_reservation(described: Json, region: str) -> Reservation:
    return Reservation(
        described["CapacityReservationId"],
        region,
        described["AvailabilityZone"],
        described["InstanceType"],
        has_room=described["AvailableInstanceCount"] > 0,
        details={
            "tenancy": described.get("Tenancy", "default"),
            "is_block": described.get("ReservationType") == "capacity-block",
            "placement_group": described.get("PlacementGroupArn", "").partition("/")[2],
        },
    )


def is_placed(reservation: Reservation) -> bool:
    """Whether its machines are close together already, and can join no other placement group."""
    return bool(reservation.details.get("is_block") or reservation.details.get("placement_group"))


def use_reservation(request: Json, reservation: Reservation) -> None:
    details = reservation.details
    request["CapacityReservationSpecification"] = {
        "CapacityReservationTarget": {"CapacityReservationId": reservation.id}
    }
    if details.get("tenancy", "default") != "default":
        request["Placement"]["Tenancy"] = details["tenancy"]
    if details.get("is_block"):
        request["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
    elif details.get("placement_group"):
        request["Placement"]["GroupName"] = details["placement_group"]
