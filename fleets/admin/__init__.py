from fleets.admin import audit, fleets, gateways, instances, launches, sharing, volumes

__all__ = ["audit", "fleets", "gateways", "instances", "launches", "sharing", "volumes"]
