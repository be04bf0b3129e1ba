from collections.abc import Mapping

from backends.aws.api import Api, where
from backends.aws.failures import ignoring
from backends.aws.tags import tag_specifications
from backends.errors import Throttled


def create_group(api: Api, region: str, name: str, tags: Mapping[str, str]) -> None:
    if _state_of(api, region, name) == "available":
        return
    with ignoring("InvalidPlacementGroup.Duplicate"):
        api.call(
            region,
            "ec2:CreatePlacementGroup",
            GroupName=name,
            Strategy="cluster",
            TagSpecifications=tag_specifications(tags, "placement-group"),
        )
    if _state_of(api, region, name) != "available":
        raise Throttled(f"The placement group {name} in {region} is not ready yet.")


def delete_group(api: Api, region: str, name: str) -> None:
    with ignoring("InvalidPlacementGroup.Unknown"):
        api.call(region, "ec2:DeletePlacementGroup", GroupName=name)


def _state_of(api: Api, region: str, name: str) -> str | None:
    filters = where({"group-name": name})
    found = api.items(region, "ec2:DescribePlacementGroups", "PlacementGroups", Filters=filters)
    return next((group["State"] for group in found), None)
