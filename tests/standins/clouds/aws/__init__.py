"""A stand-in for AWS: moto, behind a wrapper that adds what moto lacks and refuses what AWS refuses."""

import gc
import os

os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"  # Seconds for each region.
gc.set_threshold(20_000)  # As in the server. With the default, collecting doubles the cost of an SDK client.

from tests.standins.clouds.aws.cloud import AwsCloud  # noqa: E402

__all__ = ["AwsCloud"]
