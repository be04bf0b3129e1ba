"""A registry login is a thing of its own at Runpod. Each launch gets one, which is found by its name."""

from backends.errors import Fatal, Unsure
from backends.protocol import Json, RegistryLogin, Ticket
from backends.runpod.api import RunpodApi

_MAX_LENGTHS = {"username": 191, "password": 16384}


def as_secrets(login: RegistryLogin) -> dict[str, str]:
    secrets = {"username": login.username, "password": login.password}
    for field, most in _MAX_LENGTHS.items():
        if not 0 < len(secrets[field]) <= most:
            raise Fatal(f"Runpod takes a `registry_auth` whose `{field}` has 1 to {most:,} characters.")
    return secrets


def provide(api: RunpodApi, ticket: Ticket) -> str:
    """Return its id."""
    if stored := _stored_for(api, ticket):
        return stored[0]
    try:
        return str(api.create("/registries", {"name": _name(ticket), **ticket.secrets})["id"])
    except (Fatal, Unsure) as error:  # Its words may quote the request.
        raise type(error)("Runpod has not confirmed that it stored the `registry_auth`.") from None


def withdraw(api: RunpodApi, ticket: Ticket) -> None:
    """Raises `Fatal` while a pod has it."""
    for login_id in _stored_for(api, ticket):
        api.delete(f"/registries/{login_id}")


def every_login(api: RunpodApi) -> list[Json]:
    return list(api.get("/registries")["registries"])


def region_in(name: str) -> str:
    """A login is in no region, but the audit goes by regions, so its name has that of its launch."""
    return name.partition("/")[2]


def _name(ticket: Ticket) -> str:
    return f"{ticket.request['body']['name']}/{ticket.region}"


def _stored_for(api: RunpodApi, ticket: Ticket) -> list[str]:
    return [login["id"] for login in every_login(api) if login["name"] == _name(ticket)]
