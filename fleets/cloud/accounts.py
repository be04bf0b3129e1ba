from collections.abc import Collection

from backends.models import Account
from dstackd.core.errors import Refused
from dstackd.core.text import quoted


def refuse_while_it_has_machines(account: Account, kept_regions: Collection[str] | None, **_: object) -> None:
    """Without the backend, or that region of it, nothing could terminate them."""
    kept = {region.lower() for region in kept_regions or ()}
    launches = account.launches.open().select_related("instance")
    if names := sorted(
        launch.instance.name for launch in launches if launch.offer.region.lower() not in kept
    ):
        raise Refused(
            f"Backend '{account}' still has the machines of {quoted(names[:10])}. "
            "Delete those instances or their fleets, and wait until they are terminated."
        )
    if account.placement_groups.exclude(region__in=kept).exists():
        raise Refused(f"Backend '{account}' is still deleting a placement group. Try again in a minute.")
