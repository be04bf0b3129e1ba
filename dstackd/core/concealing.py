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
    if name == "headers" and isinstance(value, list):  # A probe's, which the client fills from `env`.
        return [{**header, "value": HIDDEN} for header in value]
    if name in _SECRET_FIELDS and isinstance(value, str):
        return HIDDEN
    return conceal(value)
