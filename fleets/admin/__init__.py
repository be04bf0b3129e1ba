from fleets.admin import audit, gateways, machines, sharing, volumes

__all__ = ["audit", "gateways", "machines", "sharing", "volumes"]
