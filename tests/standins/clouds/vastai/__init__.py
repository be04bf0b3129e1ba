from tests.standins.clouds.vastai.cloud import VastCloud

__all__ = ["VastCloud"]
