"""This server's security groups, which any number of workers may set up at once."""

from dataclasses import dataclass
from datetime import timedelta
from uuid import UUID

from backends.aws.api import Api, where
from backends.aws.failures import ignoring, too_early_on
from backends.aws.tags import tag_specifications
from backends.errors import Throttled
from backends.protocol import SERVER_TAG, Json


@dataclass(frozen=True)
class Firewall:
    prefix: str
    ports: tuple[int, ...]
    is_open_within: bool

    def name_for(self, server_id: UUID) -> str:
        return f"{self.prefix}-{server_id.hex}"


FOR_HOSTS = Firewall("dstackd", (22,), is_open_within=True)
FOR_GATEWAYS = Firewall("dstackd-gateway", (22, 80, 443), is_open_within=False)
FOR_BALANCERS = Firewall("dstackd-balancer", (80, 443), is_open_within=False)
BEHIND_BALANCERS = Firewall("dstackd-balanced", (22,), is_open_within=False)


def ensure_group(api: Api, server_id: UUID, region: str, vpc_id: str, firewall: Firewall) -> str:
    """Return its id, once AWS shows it and it has all its rules."""
    key = ("security group", region, vpc_id, firewall)
    return api.memo.get(key, lambda: _set_up(api, server_id, region, vpc_id, firewall))


def has_group(api: Api, server_id: UUID, region: str, firewall: Firewall) -> bool:
    """In any VPC."""
    filters = where({"group-name": firewall.name_for(server_id)})
    return any(api.items(region, "ec2:DescribeSecurityGroups", "SecurityGroups", Filters=filters))


def admit(api: Api, region: str, group_id: str, port: int, *, source: str) -> None:
    """Open a port to the members of the group `source`, when they come from their private addresses."""
    rule = {"IpProtocol": "tcp", "FromPort": port, "ToPort": port, "UserIdGroupPairs": [{"GroupId": source}]}

    def add() -> None:
        with too_early_on("InvalidGroup.NotFound"), ignoring("InvalidPermission.Duplicate"):
            api.call(region, "ec2:AuthorizeSecurityGroupIngress", GroupId=group_id, IpPermissions=[rule])

    api.memo.get(("admission", region, group_id, port, source), add)


def _set_up(api: Api, server_id: UUID, region: str, vpc_id: str, firewall: Firewall) -> str:
    name = firewall.name_for(server_id)

    def look() -> Json | None:
        filters = where({"vpc-id": vpc_id, "group-name": name})
        return next(api.items(region, "ec2:DescribeSecurityGroups", "SecurityGroups", Filters=filters), None)

    if (group := look()) is None:
        with ignoring("InvalidGroup.Duplicate"):
            api.call(
                region,
                "ec2:CreateSecurityGroup",
                GroupName=name,
                Description="Machines that dstackd launches",
                VpcId=vpc_id,
                TagSpecifications=tag_specifications(
                    {**(api.config.tags or {}), SERVER_TAG: server_id.hex}, "security-group"
                ),
            )
        group = look()
    if group is None:
        raise Throttled(f"AWS does not show the security group {name} yet.", retry_after=timedelta(seconds=1))
    # One by one: a rule that another worker has just added would fail a whole batch.
    for action, rule in _missing_rules(group, firewall):
        with too_early_on("InvalidGroup.NotFound"), ignoring("InvalidPermission.Duplicate"):
            api.call(region, action, GroupId=group["GroupId"], IpPermissions=[rule])
    return str(group["GroupId"])


def _missing_rules(group: Json, firewall: Firewall) -> list[tuple[str, Json]]:
    inward, outward = group.get("IpPermissions", []), group.get("IpPermissionsEgress", [])
    # A port that has any rule is left alone, so that an admin can narrow its sources.
    ruled = {rule.get("FromPort") for rule in inward if rule["IpProtocol"] == "tcp"}
    missing: list[tuple[str, Json]] = [
        (
            "ec2:AuthorizeSecurityGroupIngress",
            {"IpProtocol": "tcp", "FromPort": port, "ToPort": port, "IpRanges": [{"CidrIp": "0.0.0.0/0"}]},
        )
        for port in firewall.ports
        if port not in ruled
    ]
    if firewall.is_open_within:
        within = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group["GroupId"]}]}
        # EFA's traffic is not IP, so the default rule that lets everything out does not cover it.
        sides = {"ec2:AuthorizeSecurityGroupIngress": inward, "ec2:AuthorizeSecurityGroupEgress": outward}
        missing += [(action, within) for action, rules in sides.items() if not _is_open_to(group, rules)]
    return missing


def _is_open_to(group: Json, rules: list[Json]) -> bool:
    peers = (
        peer for rule in rules if rule["IpProtocol"] == "-1" for peer in rule.get("UserIdGroupPairs", ())
    )
    return any(peer.get("GroupId") == group["GroupId"] for peer in peers)
