from fleets.admin import audit, gateways, machines, volumes

__all__ = ["audit", "gateways", "machines", "volumes"]
