from tests.standins.clouds.runpod.cloud import RunpodCloud

__all__ = ["RunpodCloud"]
