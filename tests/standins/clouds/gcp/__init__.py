from tests.standins.clouds.gcp.cloud import GcpCloud

__all__ = ["GcpCloud"]
