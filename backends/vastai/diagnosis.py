"""Trying an account without renting anything."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from uuid import uuid4

from backends.errors import BackendError, Fatal, NoBalance, NoCapacity
from backends.protocol import Finding, Json
from backends.vastai.api import VastApi, patiently
from backends.vastai.config import VastConfig
from backends.vastai.failures import SearchesSpent
from backends.vastai.names import country_of, region_of

NO_OFFER = "0"
ROWS_A_LOOK = 20
NO_CREDIT = "The account has no credit. Add some in Vast.ai's console."


def check(api: VastApi, config: VastConfig) -> str:
    user = patiently(api.user)
    _try_permissions(api)
    with suppress(SearchesSpent):
        _try_regions(api, config)
    return str(user["id"])


def diagnose(api: VastApi, config: VastConfig) -> Iterator[Finding]:
    try:
        user = patiently(api.user)
    except BackendError as error:
        yield Finding("credentials", False, str(error))
        return
    yield Finding("credentials", True, f"Signed in to the account {user['id']}.")
    yield Finding.of("permissions", partial(_try_permissions, api))
    yield Finding.of("balance", partial(_try_balance, user))
    if config.regions:
        yield Finding.of("regions", partial(_try_regions, api, config))


def funds_of(user: Json) -> float | None:
    """Money paid in is `credit`, and a debt is a negative `balance`. None: the answer has neither."""
    amounts = [user[key] for key in ("credit", "balance") if isinstance(user.get(key), int | float)]
    return sum(amounts) if amounts else None


def is_empty(user: Json) -> bool:
    return (funds := funds_of(user)) is not None and funds <= 0


def _try_permissions(api: VastApi) -> str:
    api.instances("dstackd-check")
    with suppress(SearchesSpent):
        api.search_patiently({"limit": 1})
    # Only a key that may rent learns that there is no such offer.
    with suppress(Fatal, NoCapacity, NoBalance):
        patiently(partial(api.rent, NO_OFFER, {}, holder=uuid4()))
    return "The key may search offers, and list, rent and destroy instances."


def _try_balance(user: Json) -> str:
    if is_empty(user):
        raise NoBalance(NO_CREDIT)
    funds = funds_of(user)
    return "Vast.ai does not report it." if funds is None else f"${funds:,.2f}."


def _try_regions(api: VastApi, config: VastConfig) -> str:
    """There is no list of places, and a search knows only their countries."""
    unseen = set(map(country_of, config.regions or ()))
    while unseen:
        rows = api.search_patiently({"geolocation": {"in": sorted(unseen)}, "limit": ROWS_A_LOOK})
        if not (seen := unseen & {country_of(region_of(row)) for row in rows}):
            names = ", ".join(region for region in config.regions or () if country_of(region) in unseen)
            raise Fatal(f"Vast.ai has no machine in the country of {names}. Fix `regions`.")
        unseen -= seen
    return "Vast.ai has machines in the country of each."
