from fleets.admin import audit, machines, volumes

__all__ = ["audit", "machines", "volumes"]
