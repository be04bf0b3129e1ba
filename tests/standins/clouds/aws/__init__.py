"""A stand-in for AWS: moto, behind a wrapper that adds what moto lacks and refuses what AWS refuses."""

import os

os.environ["MOTO_EC2_LOAD_DEFAULT_AMIS"] = "false"  # Seconds for each region.

from tests.standins.clouds.aws.cloud import AwsCloud

__all__ = ["AwsCloud"]
