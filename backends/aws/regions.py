"""Which regions a backend uses."""

from backends.aws.api import Api
from backends.aws.config import AwsConfig
from backends.errors import Fatal

# None of them has to be enabled first. They are dstack's too, so a configuration means the same to both.
DEFAULT_REGIONS = (
    *("us-east-1", "us-east-2", "us-west-1", "us-west-2", "ca-central-1", "ap-southeast-1"),
    *("eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2", "eu-west-3"),
)
_NEVER_DISABLED = (
    *DEFAULT_REGIONS,
    *("ap-northeast-1", "ap-northeast-2", "ap-northeast-3", "ap-south-1", "ap-southeast-2", "sa-east-1"),
    *("us-gov-east-1", "us-gov-west-1", "cn-north-1", "cn-northwest-1", "eusc-de-east-1"),
)


def home_region(config: AwsConfig) -> str:
    """Where to ask about the whole account. A region that is disabled would blame the credentials."""
    return next((region for region in config.named_regions if region in _NEVER_DISABLED), DEFAULT_REGIONS[0])


def enabled_regions(api: Api) -> list[str]:
    return [region for region, is_enabled in _all_regions(api).items() if is_enabled]


def used_regions(api: Api) -> list[str]:
    config = api.config
    if config.regions:
        return list(dict.fromkeys(config.regions))
    wanted = {*DEFAULT_REGIONS, *config.named_regions}
    if not (regions := [region for region in enabled_regions(api) if region in wanted]):
        raise Fatal("The AWS account has none of the default regions. Name its own in `regions`.")
    return regions


def check_regions(api: Api) -> None:
    known = _all_regions(api)
    for region in (*(api.config.regions or ()), *(api.config.vpc_ids or ())):
        if region not in known:
            raise Fatal(f"AWS has no region '{region}'. This account has: {', '.join(enabled_regions(api))}.")
    for region in api.config.named_regions:
        if not known[region]:
            raise Fatal(f"The region '{region}' is not enabled for this AWS account. Enable or remove it.")


def _all_regions(api: Api) -> dict[str, bool]:
    def fetch() -> dict[str, bool]:
        found = api.items(home_region(api.config), "ec2:DescribeRegions", "Regions", AllRegions=True)
        return dict(sorted((it["RegionName"], it.get("OptInStatus") != "not-opted-in") for it in found))

    return api.memo.get("regions", fetch)
