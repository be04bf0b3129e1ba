"""Trying an account without creating anything."""

from collections.abc import Iterator
from functools import partial

from backends.errors import Fatal, NoBalance, NotAllowed
from backends.protocol import Finding
from backends.runpod.api import NO_BALANCE, RunpodApi
from backends.runpod.config import RunpodConfig, is_community
from backends.runpod.stock import credit, data_centres

_SCOPES = {"/pods": "pods", "/clusters": "clusters", "/network-volumes": "volumes", "/registries": "secrets"}


def check(api: RunpodApi, config: RunpodConfig) -> str:
    """An empty account passes: its offers say so until it has credit."""
    account_id = _account_id(api)
    _try_permissions(api)
    _try_regions(api, config)
    return account_id


def diagnose(api: RunpodApi, config: RunpodConfig) -> Iterator[Finding]:
    yield (signed_in := Finding.of("credentials", lambda: f"Signed in to the account {_account_id(api)}."))
    if signed_in.is_ok:
        yield Finding.of("permissions", partial(_try_permissions, api))
        yield Finding.of("regions", partial(_try_regions, api, config))
        yield Finding.of("balance", partial(_try_balance, api))


def _account_id(api: RunpodApi) -> str:
    return str(api.get("/account")["id"])


def _try_permissions(api: RunpodApi) -> str:
    lacking = []
    for path, scope in _SCOPES.items():
        try:
            api.get(path, **({} if scope == "secrets" else {"limit": 1}))
        except NotAllowed:
            lacking.append(f"{scope}:read")
        if not api.may_change(path):
            lacking.append(f"{scope}:write")
    if lacking:
        raise NotAllowed(f"The Runpod API key lacks {', '.join(lacking)}. Edit the key in Runpod's console.")
    return f"The key may read and write {', '.join(_SCOPES.values())}."


def _try_regions(api: RunpodApi, config: RunpodConfig) -> str:
    known = data_centres(api)
    named = [region for region in config.regions or known if not is_community(region)]
    if unknown := [region.lower() for region in named if region not in known]:
        choice = ", ".join(sorted(known)).lower()
        raise Fatal(f"Runpod has no data centre {', '.join(unknown)}. Fix `regions`. It has: {choice}.")
    stores = [region for region in named if known[region]["networkVolumeTypes"]]
    return f"Data centres: {len(named)}. With network volumes: {', '.join(stores) or 'none'}."


def _try_balance(api: RunpodApi) -> str:
    try:
        left = credit(api)
    except NotAllowed:
        return "The key lacks billing:read, so an empty account shows only when a launch is refused."
    if left is not None and left <= 0:
        raise NoBalance(NO_BALANCE)
    return "The account is billed afterwards." if left is None else f"The account has ${left:,.2f}."
