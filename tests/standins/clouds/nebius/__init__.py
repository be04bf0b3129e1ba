from tests.standins.clouds.nebius.cloud import NebiusCloud

__all__ = ["NebiusCloud"]
