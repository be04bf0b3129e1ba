"""What is tried when a configuration is saved."""

from backends.aws.api import Api
from backends.aws.failures import Rejected, Unusable
from backends.aws.images import find_image, sources_of_kind
from backends.aws.network import find_network
from backends.aws.regions import check_regions, home_region, used_regions
from backends.aws.tags import check_tags
from backends.errors import Fatal
from backends.side_by_side import ask_each


def check(api: Api) -> str:
    check_tags(api.config.tags or {})
    account_id = str(api.identify(home_region(api.config))["Account"])
    check_regions(api)
    networks = ask_each(used_regions(api), lambda region: find_network(api, region))
    networks.require_any()
    for region, error in networks.errors.items():
        if region in api.config.named_regions:
            raise error
    check_instance_profile(api)
    _check_own_images(api, list(networks.results))
    return account_id


def check_instance_profile(api: Api) -> None:
    if not (name := api.config.iam_instance_profile):
        return
    try:
        api.call(home_region(api.config), "iam:GetInstanceProfile", InstanceProfileName=name)
    except Rejected as error:
        if error.code != "NoSuchEntity":
            raise
        raise Fatal(
            f"The AWS account has no instance profile '{name}'. Correct `iam_instance_profile`."
        ) from None


def _check_own_images(api: Api, regions: list[str]) -> None:
    """An image belongs to one region, so it is enough that some region has it."""
    for field, own in api.config.os_images or ():
        sources = sources_of_kind(api.config, has_gpus=field == "nvidia")
        if own and not any(find_image(api, region, source) for source in sources for region in regions):
            raise Unusable(
                f"No image named '{own.name}' of the owner {own.owner} is in {', '.join(regions)}. "
                f"Correct `os_images.{field}`."
            )
