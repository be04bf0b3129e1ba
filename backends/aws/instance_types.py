"""Which instance types can be used, where, and what they can do."""

from collections import defaultdict

from backends.aws.api import Api, where
from backends.aws.config import AwsConfig

# No ARM unless it is asked for: it is the cheapest, and many container images are for x86 only.
_CPU_FAMILIES = ("t3", "c5", "m5", "c7i", "m7i", "r7i")
# Those whose GPUs are whole, and work with the open driver of the public image.
_GPU_FAMILIES = (
    *("g4dn", "g5", "g6", "g6e", "gr6", "g7", "g7e"),
    *("p4d", "p4de", "p5", "p5e", "p5en", "p6-b200", "p6-b300"),
)
FAMILIES = frozenset(_CPU_FAMILIES + _GPU_FAMILIES)


def offered_zones(api: Api, region: str) -> dict[str, set[str]]:
    """For each usable type that the region has."""
    return _offered(api, region, _usable_patterns(api.config))


def zones_with(api: Api, region: str, instance_type: str) -> set[str]:
    """For any type, also one that hosts cannot have."""
    return _offered(api, region, [instance_type]).get(instance_type, set())


def architecture_of(api: Api, region: str, instance_type: str) -> str:
    found = api.items(region, "ec2:DescribeInstanceTypes", "InstanceTypes", InstanceTypes=[instance_type])
    return "arm64" if "arm64" in next(found)["ProcessorInfo"]["SupportedArchitectures"] else "x86_64"


def _offered(api: Api, region: str, patterns: list[str]) -> dict[str, set[str]]:
    filters = where({"instance-type": patterns})
    zones = defaultdict(set)
    for offering in api.items(
        region,
        "ec2:DescribeInstanceTypeOfferings",
        "InstanceTypeOfferings",
        LocationType="availability-zone",
        Filters=filters,
        MaxResults=1000,
    ):
        zones[offering["InstanceType"]].add(offering["Location"])
    return dict(zones)


def _usable_patterns(config: AwsConfig) -> list[str]:
    named = (name.lower() for name in config.experimental_instance_types or ())
    return [*(f"{family}.*" for family in sorted(FAMILIES)), "t2.small", *named]


def can_be_clustered(instance_type: str) -> bool:
    family = instance_type.partition(".")[0]
    return not family.startswith(("t2", "t3", "t4", "mac")) and not family.endswith("-flex")


def efa_cards(api: Api, region: str, instance_type: str) -> list[int]:
    """The network cards that each get an EFA interface."""

    def fetch() -> list[int]:
        found = api.items(region, "ec2:DescribeInstanceTypes", "InstanceTypes", InstanceTypes=[instance_type])
        network = next(found)["NetworkInfo"]
        count = network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 0)
        cards = {it["NetworkCardIndex"]: it.get("InterfaceTypes") for it in network.get("NetworkCards", ())}
        # Older SDKs drop `InterfaceTypes`. On p6-b300, the one card too many is the first.
        first = 1 if 1 < count < len(cards) else 0
        capable = [index for index, kinds in cards.items() if ("efa" in kinds if kinds else index >= first)]
        return sorted(capable)[:count]

    return api.memo.get(("efa", region, instance_type), fetch)
