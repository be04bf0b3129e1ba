"""Trying an account without renting anything."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from backends.errors import BackendError, Fatal, NoBalance, NoCapacity
from backends.protocol import Finding, Json
from backends.vastai.api import VastApi, patiently
from backends.vastai.config import VastConfig
from backends.vastai.failures import SearchesSpent
from backends.vastai.names import country_of, region_of

NO_OFFER = "0"
ROWS_A_LOOK = 20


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
    yield _finding("permissions", partial(_try_permissions, api))
    yield _finding("balance", partial(_try_balance, user))
    if config.regions:
        yield _finding("regions", partial(_try_regions, api, config))


def funds_of(user: Json) -> float | None:
    """Money paid in is `credit`, and a debt is a negative `balance`. None: the answer has neither."""
    amounts = [user[key] for key in ("credit", "balance") if isinstance(user.get(key), int | float)]
    return sum(amounts) if amounts else None


def is_empty(user: Json) -> bool:
    return (funds := funds_of(user)) is not None and funds <= 0


def _finding(subject: str, attempt: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, True, attempt())
    except BackendError as error:
        return Finding(subject, False, str(error))


def _try_permissions(api: VastApi) -> str:
    api.instances("dstackd-check")
    with suppress(SearchesSpent):
        patiently(partial(api.search, {"limit": 1}))
    with suppress(
        Fatal, NoCapacity, NoBalance
    ):  # Only a key that may rent learns that there is no such offer.
        patiently(partial(api.rent, NO_OFFER, {}))
    return "The key may search offers, and list, rent and destroy instances."


def _try_balance(user: Json) -> str:
    if is_empty(user):
        raise NoBalance("The account has no credit. Add some in Vast.ai's console.")
    funds = funds_of(user)
    return "Vast.ai does not report it." if funds is None else f"${funds:,.2f}."


def _try_regions(api: VastApi, config: VastConfig) -> str:
    """There is no list of places, and a search knows only their countries."""
    unseen = set(map(country_of, config.regions or ()))
    while unseen:
        rows = patiently(partial(api.search, {"geolocation": {"in": sorted(unseen)}, "limit": ROWS_A_LOOK}))
        if not (seen := unseen & {country_of(region_of(row)) for row in rows}):
            names = ", ".join(region for region in config.regions or () if country_of(region) in unseen)
            raise Fatal(f"Vast.ai has no machine in the country of {names}. Fix `regions`.")
        unseen -= seen
    return "Vast.ai has machines in the country of each."
