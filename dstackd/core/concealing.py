"""What a viewer gets of a spec. The client fills `env` from the shell, so any value may be a secret."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from dstackd.core.models import ProjectRole, User

HIDDEN = "(hidden)"

_SECRET_FIELDS = ("password", "private")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@")

Row = TypeVar("Row", bound=Mapping[str, Any])


def as_listed_to(user: User, rows: list[Row]) -> list[Row]:
    """For a reply that spans projects."""
    if user.is_global_admin:
        return rows
    memberships = user.memberships.filter(role=ProjectRole.VIEWER, project__deleted_at=None)
    viewed = set(memberships.values_list("project__name", flat=True))
    return [conceal(row) if row["project_name"] in viewed else row for row in rows]


def conceal(document: Any) -> Any:
    """A copy of a spec in wire form, or of a reply with specs in it, that the client can still parse."""
    if isinstance(document, dict):
        return {name: _conceal_field(name, value) for name, value in document.items()}
    if isinstance(document, list):
        return [conceal(item) for item in document]
    return _URL_CREDENTIALS.sub("", document) if isinstance(document, str) else document


def _conceal_field(name: str, value: Any) -> Any:
    if name == "env" and isinstance(value, dict):
        return dict.fromkeys(value, HIDDEN)
    if name == "probes" and isinstance(value, list):
        return _conceal_probes(value)
    if name == "registry_auth" and isinstance(value, dict):  # Some registries take a token for the name.
        return dict.fromkeys(value, HIDDEN)
    if name in _SECRET_FIELDS and isinstance(value, str):
        return HIDDEN
    return conceal(value)


def _conceal_probes(probes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The client fills them from `env`. It fails on two that are equal, so those get a number."""
    concealed: list[dict[str, Any]] = []
    for number, probe in enumerate(probes, start=1):
        plain = _conceal_probe(probe, HIDDEN)
        concealed.append(_conceal_probe(probe, f"(hidden-{number})") if plain in concealed else plain)
    return concealed


def _conceal_probe(probe: dict[str, Any], mark: str) -> dict[str, Any]:
    path, has_query, _ = (probe.get("url") or "").partition("?")
    hidden = {
        "url": has_query and f"{path}?{mark}",
        "body": probe.get("body") and mark,
        "headers": [{**header, "value": mark} for header in probe.get("headers") or ()],
    }
    return probe | {name: value for name, value in hidden.items() if value}
