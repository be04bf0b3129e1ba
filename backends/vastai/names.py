"""Vast.ai's names for places and GPUs, as users write them."""

import re

from backends.protocol import Json

NOWHERE = "unknown"

_NOT_OF_THE_MODEL = re.compile(r"^Tesla |^RTX (?=A\d)| (PCIE|SXM\d?|PC)$", re.IGNORECASE)


def region_of(row: Json) -> str:
    """`New York, US` is `us-newyork`."""
    place, comma, country = (row.get("geolocation") or NOWHERE).rpartition(",")
    return "".join((f"{country}-{place}" if comma else country).lower().split())


def country_of(region: str) -> str:
    return region.partition("-")[0].upper()


def gpu_name(name: str) -> str:
    return _NOT_OF_THE_MODEL.sub("", name.replace("_", " ")).replace(" ", "")
