"""`dstackd backend check`: credentials, then each region's network, images and permissions."""

from collections.abc import Iterator
from functools import partial
from uuid import UUID

from backends.aws.api import Api
from backends.aws.checks import check_instance_profile
from backends.aws.failures import Rejected, ignoring
from backends.aws.images import find_image, require_image, sources_of_kind, ubuntu
from backends.aws.network import find_network
from backends.aws.quotas import quota_code, read_quota
from backends.aws.regions import check_regions, home_region, used_regions
from backends.aws.tags import check_tags, tag_specifications
from backends.aws.tickets import SMALL_TYPE, basic_request, profile_fields, zone_for
from backends.errors import BackendError, NotAllowed
from backends.protocol import SERVER_TAG, Finding, Json
from backends.side_by_side import ask_each

_NOBODY = "0123456789abcdef0"  # For the ids of things that do not exist.
_READS = (
    *("ec2:DescribeAddresses", "ec2:DescribeCapacityReservations", "ec2:DescribeImages"),
    *("ec2:DescribeInstanceTypeOfferings", "ec2:DescribeInstanceTypes", "ec2:DescribeInstances"),
    *("ec2:DescribePlacementGroups", "ec2:DescribeRouteTables", "ec2:DescribeSecurityGroups"),
    *("ec2:DescribeSubnets", "ec2:DescribeVolumes", "ec2:DescribeVpcs"),
)


def diagnose(api: Api, server_id: UUID) -> Iterator[Finding]:
    yield (signed_in := Finding.of("credentials", lambda: _try_credentials(api)))
    if not signed_in.is_ok:
        return
    try:
        check_regions(api)
        regions = used_regions(api)
    except BackendError as error:
        yield Finding("regions", False, str(error))
        return
    yield Finding("regions", True, f"Using {', '.join(regions)}.")
    if api.config.tags:
        yield Finding.of("tags", lambda: _try_tags(api))
    if api.config.iam_instance_profile:
        yield Finding.of("instance profile", lambda: _try_instance_profile(api))
    answers = ask_each(regions, lambda region: list(_diagnose_region(api, server_id, region)))
    for findings in answers.results.values():
        yield from findings


def _try_credentials(api: Api) -> str:
    return f"Signed in as {api.identify(home_region(api.config))['Arn']}."


def _try_tags(api: Api) -> str:
    check_tags(api.config.tags or {})
    return "Accepted."


def _try_instance_profile(api: Api) -> str:
    check_instance_profile(api)
    return "Accepted."


def _diagnose_region(api: Api, server_id: UUID, region: str) -> Iterator[Finding]:
    yield Finding.of(f"{region} network", lambda: _try_network(api, region))
    for kind in ("CPU", "GPU"):
        yield Finding.of(f"{region} {kind} image", partial(_try_image, api, region, has_gpus=kind == "GPU"))
    yield Finding.of(f"{region} quotas", lambda: _try_quotas(api, region))
    yield Finding.of(f"{region} load balancers", lambda: _try_balancers(api, region))
    tags = {**(api.config.tags or {}), SERVER_TAG: server_id.hex}
    yield Finding.of(f"{region} launch", lambda: _try_launch(api, region, tags))
    yield from _try_permissions(api, region, tags)


def _try_network(api: Api, region: str) -> str:
    network, kind = find_network(api, region), "public" if api.config.has_public_ips else "private"
    return f"{network.vpc_id} has {kind} subnets in {', '.join(sorted(network.subnets))}."


def _try_image(api: Api, region: str, *, has_gpus: bool) -> str:
    if not (sources := sources_of_kind(api.config, has_gpus=has_gpus)):
        return "`os_images` names none, so such machines are not offered."
    found = [image for source in sources if (image := find_image(api, region, source))]
    images = found or [require_image(api, region, sources[0])]
    return "; ".join(f"{it.id} is '{it.name}', of {it.root_gb} GB" for it in images) + "."


def _try_quotas(api: Api, region: str) -> str:
    classes = {"standard": "m5", "G": "g5", "P": "p5"}
    try:
        limits = [
            f"{read_quota(api, region, code):.0f} {'spot' if spot else 'on-demand'} {name}"
            for name, family in classes.items()
            for spot in (False, True)
            if (code := quota_code(family, spot=spot))
        ]
    except (NotAllowed, Rejected) as error:
        return f"Unknown, so offers that exceed them show as available. {error}"
    return f"vCPUs: {', '.join(limits)}."


def _try_balancers(api: Api, region: str) -> str:
    try:
        api.call(region, "elasticloadbalancing:DescribeLoadBalancers", PageSize=1)
    except NotAllowed as error:
        return f"They cannot be listed, so no gateway can have an `acm` certificate. {error}"
    return "They can be listed. AWS has no dry run of their other actions."


def _try_launch(api: Api, region: str, tags: dict[str, str]) -> str:
    """It also tries the permissions to tag and to pass the instance profile's role."""
    sources = [it for has_gpus in (False, True) for it in sources_of_kind(api.config, has_gpus=has_gpus)]
    own = (find_image(api, region, it) for it in sources if it.architecture == "x86_64")
    image = next(filter(None, own), None) or require_image(api, region, ubuntu("x86_64"))
    network = find_network(api, region)
    zone = zone_for(api, region, network, SMALL_TYPE)
    request = basic_request(SMALL_TYPE, image, 0, tags) | profile_fields(api.config)
    interface = {"DeviceIndex": 0, "SubnetId": network.subnets[zone]}
    request["NetworkInterfaces"] = [interface | {"AssociatePublicIpAddress": api.config.has_public_ips}]
    _dry_run(api, region, "ec2:RunInstances", request)
    return f"A dry run of a {SMALL_TYPE} in {zone} was accepted."


def _try_permissions(api: Api, region: str, tags: dict[str, str]) -> Iterator[Finding]:
    subject, allowed, undecided = f"{region} permissions", 0, []
    for action, params in _dry_runs(region, tags).items():
        try:
            _dry_run(api, region, action, params)
            allowed += 1
        except Rejected:  # AWS may look for the thing before it looks at the policy.
            undecided.append(action)
        except NotAllowed as error:
            yield Finding(subject, False, str(error))
        except BackendError as error:  # Each of the rest might take as long to fail.
            yield Finding(subject, False, str(error))
            return
    doubt = f" AWS would not say without a real resource: {', '.join(undecided)}." if undecided else ""
    yield Finding(subject, True, f"{allowed} actions are allowed.{doubt}")


def _dry_runs(region: str, tags: dict[str, str]) -> dict[str, Json]:
    def tagged(resource_type: str, **params: object) -> Json:
        return {**params, "TagSpecifications": tag_specifications(tags, resource_type)}

    name, volume = "dstackd-check", {"VolumeId": f"vol-{_NOBODY}"}
    rule = {"GroupId": f"sg-{_NOBODY}", "IpPermissions": [{"IpProtocol": "-1"}]}
    address = {"AllocationId": f"eipalloc-{_NOBODY}"}
    return {action: {} for action in _READS} | {
        "ec2:TerminateInstances": {"InstanceIds": [f"i-{_NOBODY}"]},
        "ec2:CreateSecurityGroup": tagged("security-group", GroupName=name, Description=name),
        "ec2:AuthorizeSecurityGroupIngress": rule,
        "ec2:AuthorizeSecurityGroupEgress": rule,
        "ec2:CreateVolume": tagged("volume", AvailabilityZone=f"{region}a", Size=1),
        "ec2:AttachVolume": volume | {"InstanceId": f"i-{_NOBODY}", "Device": "/dev/sdf"},
        "ec2:DetachVolume": volume,
        "ec2:DeleteVolume": volume,
        "ec2:CreatePlacementGroup": tagged("placement-group", GroupName=name, Strategy="cluster"),
        "ec2:DeletePlacementGroup": {"GroupName": name},
        "ec2:AllocateAddress": tagged("elastic-ip", Domain="vpc"),
        "ec2:AssociateAddress": address | {"NetworkInterfaceId": f"eni-{_NOBODY}"},
        "ec2:DisassociateAddress": {"AssociationId": f"eipassoc-{_NOBODY}"},
        "ec2:ReleaseAddress": address,
    }


def _dry_run(api: Api, region: str, action: str, params: Json) -> None:
    with ignoring("DryRunOperation"):
        api.call(region, action, DryRun=True, **params)
