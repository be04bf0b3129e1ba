"""An order as the request that rents its offer."""

import re
from contextlib import suppress

from backends.boot import CONTAINER_USER, container_script
from backends.errors import Fatal, NoCapacity, Throttled, Unsure
from backends.matching import MIB_PER_GB
from backends.names import registry_of
from backends.protocol import Container, Json, Order, Ticket
from backends.vastai.api import OFFER_ID, VastApi

SSH_PORT = 10122  # In the container. The host maps one of its own to it.

_PROVIDERS_SECRETS = ("CONTAINER_API_KEY", "JUPYTER_TOKEN", "OPEN_BUTTON_TOKEN")
_IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:/@-]{0,1023}")
# Vast.ai takes a login as the arguments of `docker login`, in one string, and documents no quoting.
_LOGIN_MARKS = "_.,:/@%+=-"
_LOGIN_WORD = re.compile(rf"(?!-)[A-Za-z0-9{_LOGIN_MARKS}]+")


def container_ticket(api: VastApi, order: Order, label: str) -> Ticket:
    offer, container = order.offer, order.container
    if container is None:
        raise Fatal("Vast.ai rents a container for one job, and no host.")
    if not _IMAGE.fullmatch(container.image):
        raise Fatal(f"{container.image[:100]!r} is not the name of an image. Fix `image`.")
    secrets = _login_of(container)
    body: Json = {
        "client_id": "me",
        "label": label,
        "image": container.image,
        "disk": offer.hardware.disk_mib // MIB_PER_GB,
        "user": "root",
        "runtype": "args",
        "onstart": "/bin/sh",  # With that `runtype`, this is the entry point.
        "args": ["-c", container_script(order.public_key, port=SSH_PORT, hidden=_PROVIDERS_SECRETS)],
        "env": {f"-p {SSH_PORT}:{SSH_PORT}": "1"},
        "cancel_unavail": True,
    }
    if offer.spot:
        body["price"] = order.details["price"]
    else:
        _refuse_if_dearer(api, offer.instance_type, order.details["price"])
    request = {"offer": offer.instance_type, "body": body}
    return Ticket(order.token, offer.region, None, CONTAINER_USER, request, secrets)


def body_of(ticket: Ticket) -> Json:
    """With its secrets."""
    body: Json = ticket.request["body"]
    if not (login := ticket.secrets):
        return body
    registry = registry_of(body["image"])
    return body | {"image_login": f"-u {login['username']} -p {login['password']} {registry}"}


def passwords_of(ticket: Ticket) -> list[str]:
    return [ticket.secrets["password"]] if ticket.secrets else []


def _login_of(container: Container) -> dict[str, str]:
    if container.login is None:
        return {}
    login = {"username": container.login.username, "password": container.login.password}
    for name, value in login.items():
        if not _LOGIN_WORD.fullmatch(value):
            raise Fatal(
                f"Vast.ai cannot take the `{name}` of `registry_auth`. It may have only letters, digits and "
                f"`{_LOGIN_MARKS}`, and may not start with `-`. Use an access token."
            )
    return login


def _refuse_if_dearer(api: VastApi, offer_id: str, listed_price: float) -> None:
    """Renting names no price, and the host may have raised it since the survey."""
    with suppress(Fatal, Throttled, Unsure):  # A search that fails must not stop launches.
        for row in api.search({OFFER_ID: {"eq": int(offer_id)}, "limit": 1}):
            if str(row["id"]) == offer_id and (row["dph_base"] or 0) > listed_price + 0.0001:
                raise NoCapacity(
                    f"Its price has risen from ${listed_price:g} to ${row['dph_base']:g} an hour."
                )
