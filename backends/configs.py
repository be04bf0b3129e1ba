"""A backend's configuration on its way in and out. Secrets only ever go in."""

import json
from collections.abc import Callable
from typing import Any

import yaml
from pydantic import SecretStr, ValidationError

from backends.models import Account
from backends.protocol import BackendConfig, Json
from backends.registry import backend_class, backend_types
from dstackd.core.documents import load_yaml
from dstackd.core.errors import Refused
from dstackd.core.specs.problems import describe_error, describe_problems

SECRET_FIELDS = ("creds", "kubeconfig")  # Each value under them is a secret, but for a `type`.
# Shown for each secret, since the client insists on those fields. Sent back, it keeps the secret.
HIDDEN = "(hidden)"


class InvalidConfig(Refused):
    def __init__(self, kind: str, error: ValidationError) -> None:
        super().__init__(f"The backend '{kind}' is not valid. {describe_error(error)}.")
        self.problems = describe_problems(error)


def type_of(entry: object) -> str:
    if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
        raise Refused(f"A backend is a mapping with a `type`, which is one of: {', '.join(backend_types())}.")
    return str(entry["type"]).lower()


def read_yaml_entry(text: str) -> Json:
    entry: Json = load_yaml(text.encode(errors="replace"))
    type_of(entry)
    return entry


def parse_config(entry: Json, *, stored: Account | None = None) -> BackendConfig:
    """`stored` gives the secrets that the entry leaves out or hides. It reads no file."""
    entry = entry | {"type": (kind := type_of(entry))}
    earlier = stored.config if stored else {}
    for name in SECRET_FIELDS:
        if name in earlier:
            entry[name] = _revealed(entry.get(name) or HIDDEN, earlier[name])
        if _has_hidden(entry.get(name)):
            raise Refused(f"`{name}` of backend '{kind}' has {HIDDEN} in place of a secret. Give it in full.")
    try:
        return backend_class(kind).CONFIG.model_validate(entry)
    except ValidationError as error:
        raise InvalidConfig(kind, error) from None


def dump_config(config: BackendConfig) -> str:
    """JSON with the secrets, to be encrypted."""
    return json.dumps(config.model_dump(exclude_none=True), default=SecretStr.get_secret_value)


def present_config(account: Account) -> Json:
    entry = account.config
    if "contexts" in entry:  # The `regions` follow from them, and the client knows no such field here.
        entry.pop("regions", None)
    return _masked(entry, lambda _: HIDDEN)


def present_public(account: Account) -> Json:
    """What the project's members may see."""
    return {name: value for name, value in present_config(account).items() if name not in SECRET_FIELDS}


def present_yaml(account: Account) -> str:
    return _as_yaml(present_config(account))


def without_secrets(entry: Json) -> str:
    """As YAML to be edited, with a gap where a secret is to be entered again."""
    return _as_yaml(_masked(entry, lambda secret: HIDDEN if secret == HIDDEN else None))


def _as_yaml(entry: Json) -> str:
    return yaml.safe_dump(entry, sort_keys=False, allow_unicode=True)


def _masked(entry: Json, mask: Callable[[object], str | None]) -> Json:
    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: item if name == "type" else hide(item) for name, item in value.items()}
        return value and mask(value)

    return {name: hide(value) if name in SECRET_FIELDS else value for name, value in entry.items()}


def _revealed(given: Any, stored: Any) -> Any:
    if isinstance(given, dict) and isinstance(stored, dict):
        return {name: _revealed(item, stored.get(name, item)) for name, item in given.items()}
    return stored if given == HIDDEN else given


def _has_hidden(value: Any) -> bool:
    return any(map(_has_hidden, value.values())) if isinstance(value, dict) else value == HIDDEN
