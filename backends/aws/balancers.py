"""A gateway's application load balancer and target group: finding, listing and deleting them.

The two share a name that follows from the token, so a call whose answer was lost cannot make a second.
"""

import re
from collections.abc import Iterator
from hashlib import sha256
from uuid import UUID

from backends.aws.addresses import ADDRESS_PRICE
from backends.aws.api import Api
from backends.aws.failures import ignoring, too_early_on
from backends.aws.security_groups import FOR_BALANCERS, has_group
from backends.aws.tags import is_owned, token_of
from backends.errors import NotAllowed, Throttled
from backends.protocol import Json, Resource, ResourceKind

BALANCER_PRICE = 0.0225  # In dollars an hour, in us-east-1 and without traffic.
NOT_FOUND = ("LoadBalancerNotFound", "TargetGroupNotFound")
_NAME = re.compile(r"dstackd-[0-9a-f]{24}")


def name_for(server_id: UUID, token: UUID) -> str:
    """AWS allows 32 characters."""
    return f"dstackd-{sha256(server_id.bytes + token.bytes).hexdigest()[:24]}"


def find_balancer(api: Api, region: str, name: str) -> Json | None:
    """With its `Tags`."""
    with ignoring(*NOT_FOUND):
        for found in _balancers(api, region, Names=[name]):
            return _with_tags(api, region, found, found["LoadBalancerArn"])
    return None


def find_target_group(api: Api, region: str, name: str) -> Json | None:
    """With its `Tags`."""
    with ignoring(*NOT_FOUND):
        for found in _target_groups(api, region, Names=[name]):
            return _with_tags(api, region, found, found["TargetGroupArn"])
    return None


def delete_balancer(api: Api, server_id: UUID, region: str, name: str) -> bool:
    try:
        balancer = find_balancer(api, region, name)
    except NotAllowed:
        if has_group(api, server_id, region, FOR_BALANCERS):
            raise
        return True  # The account has never been allowed to make one.
    if balancer:
        if not is_owned(balancer, server_id):  # Somebody has taken the tag off to keep it.
            return True
        with ignoring(*NOT_FOUND):  # Its listeners go with it.
            arn = balancer["LoadBalancerArn"]
            api.call(region, "elasticloadbalancing:DeleteLoadBalancer", LoadBalancerArn=arn)
    if (group := find_target_group(api, region, name)) is None or not is_owned(group, server_id):
        return True
    try:
        with too_early_on("ResourceInUse"), ignoring(*NOT_FOUND):
            api.call(region, "elasticloadbalancing:DeleteTargetGroup", TargetGroupArn=group["TargetGroupArn"])
    except Throttled:  # The listeners outlast their balancer by some seconds.
        return False
    return True


def balancers_in(api: Api, server_id: UUID, region: str) -> Iterator[Resource]:
    """A target group that has outlasted its balancer stands for it, so that its removal is finished."""
    if not has_group(api, server_id, region, FOR_BALANCERS):  # Such an account need not allow the listing.
        return
    things = {
        it["TargetGroupName"]: (it["TargetGroupArn"], 0.0)
        for it in _target_groups(api, region)
        if not it.get("LoadBalancerArns")
    } | {it["LoadBalancerName"]: (it["LoadBalancerArn"], _price_of(it)) for it in _balancers(api, region)}
    for name in filter(_NAME.fullmatch, things):
        arn, price = things[name]
        with ignoring(*NOT_FOUND):  # One by one: one that has just gone would fail a whole batch.
            if is_owned(tagged := _with_tags(api, region, {}, arn), server_id):
                yield Resource(ResourceKind.BALANCER, name, region, None, token_of(tagged), price=price)


def _price_of(balancer: Json) -> float:
    addresses = len(balancer["AvailabilityZones"]) if balancer["Scheme"] == "internet-facing" else 0
    return BALANCER_PRICE + addresses * ADDRESS_PRICE


def _balancers(api: Api, region: str, **params: list[str]) -> Iterator[Json]:
    return api.items(region, "elasticloadbalancing:DescribeLoadBalancers", "LoadBalancers", **params)


def _target_groups(api: Api, region: str, **params: list[str]) -> Iterator[Json]:
    return api.items(region, "elasticloadbalancing:DescribeTargetGroups", "TargetGroups", **params)


def _with_tags(api: Api, region: str, described: Json, arn: str) -> Json:
    found = api.items(region, "elasticloadbalancing:DescribeTags", "TagDescriptions", ResourceArns=[arn])
    return described | {"Tags": [tag for it in found for tag in it.get("Tags", ())]}
