"""Reading a kubeconfig. Its errors never quote a value, which may be a secret."""

import base64
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar
from urllib.parse import urlsplit

import yaml
from pydantic import AfterValidator, ConfigDict, Field, ValidationError, model_validator

from backends.key_files import read_small_file
from backends.protocol import Json
from dstackd.core.documents import load_yaml
from dstackd.core.errors import Refused
from dstackd.core.specs.base import Spec
from dstackd.core.specs.problems import describe_error

LARGEST_FILE_BYTES = 1024 * 1024

# Passing over one of these would sign in as somebody else, or take another way to the cluster.
_UNSUPPORTED = {
    "auth-provider": "Use an `exec` plugin, a `token` or a client certificate",
    "username": "Use a `token` or a client certificate",
    "as": "Use that user's own credentials",
    "proxy-url": "Set HTTPS_PROXY for the server instead",
}


class _Section(Spec):
    model_config = ConfigDict(extra="ignore", alias_generator=lambda name: name.replace("_", "-"))

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        for name in filter(value.get, _UNSUPPORTED):
            raise ValueError(f"`{name}` is not supported. {_UNSUPPORTED[name]}")
        return {name: item for name, item in value.items() if item is not None}


def _check_base64(text: str) -> str:
    with suppress(ValueError):
        base64.b64decode(text := "".join(text.split()), validate=True)
        if text not in ("DATA+OMITTED", "REDACTED"):  # What kubectl shows instead happens to be base64.
            return text
    raise ValueError("It is not base64 of PEM. Print the kubeconfig with `kubectl config view --raw`")


def _check_url(url: str) -> str:
    url = url if "://" in url else f"https://{url}"
    with suppress(ValueError):  # Its text would quote the URL.
        parts = urlsplit(url)
        is_bare = parts.hostname and parts.port != 0 and not re.search(r"[\s?#]|//[^/]*@", url)
        if parts.scheme in ("https", "http") and is_bare:  # Messages show it, so it must hold no secret.
            return url
    raise ValueError("It should be a URL such as https://cluster.example.com:6443")


_Base64 = Annotated[str, AfterValidator(_check_base64)]


class Endpoint(_Section):
    server: Annotated[str, AfterValidator(_check_url)]
    certificate_authority: str = ""
    certificate_authority_data: _Base64 = ""
    tls_server_name: str = ""
    insecure_skip_tls_verify: bool = False


class Variable(_Section):
    name: str
    value: str = ""


class Plugin(_Section):
    """A program that prints credentials."""

    api_version: str = Field(alias="apiVersion")
    command: str = Field(min_length=1)
    args: list[str] = []
    env: list[Variable] = Field([], repr=False)
    provide_cluster_info: bool = Field(False, alias="provideClusterInfo")


class User(_Section):
    token: str = Field("", repr=False)
    token_file: str = Field("", alias="tokenFile")
    client_certificate: str = ""
    client_certificate_data: _Base64 = ""
    client_key: str = ""
    client_key_data: _Base64 = Field("", repr=False)
    exec: Plugin | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        has_certificate = bool(self.client_certificate or self.client_certificate_data)
        if has_certificate != bool(self.client_key or self.client_key_data):
            raise ValueError("A client certificate and its key go together, and one is missing")
        return self


class _Context(_Section):
    cluster: str
    user: str = ""
    namespace: str = ""


class _Named(Spec):
    model_config = ConfigDict(extra="allow")

    name: str


class _File(_Section):
    """Only the entries in use are judged, so that a stale one does no harm."""

    current_context: str = ""
    contexts: list[_Named] = []
    clusters: list[_Named] = []
    users: list[_Named] = []


@dataclass(frozen=True)
class Context:
    name: str
    endpoint: Endpoint
    user: User
    namespace: str

    @property
    def uses_server_identity(self) -> bool:
        """Plain HTTP does too: it is how a `kubectl proxy` on the server lends its own credentials."""
        endpoint, user = self.endpoint, self.user
        files = (endpoint.certificate_authority, user.token_file, user.client_certificate, user.client_key)
        return any(files) or user.exec is not None or urlsplit(endpoint.server).scheme == "http"


_Model = TypeVar("_Model", bound=_Section)


def read_contexts(text: str, names: Sequence[str] | None) -> list[Context]:
    """None names the current one. Raises `Refused`."""
    document = load_yaml(text.encode(errors="replace"))
    if not isinstance(document, dict):
        raise Refused(
            "It is no kubeconfig. Give the file's content, as `kubectl config view --raw` prints it."
        )
    file = _validated(_File, document, "The file")
    if names is None and not file.current_context:
        raise Refused("It has no `current-context`. Set one, or name the backend's `contexts`.")
    contexts = []
    for name in names or [file.current_context]:
        context = _entry(_Context, "context", file.contexts, name)
        endpoint = _entry(Endpoint, "cluster", file.clusters, context.cluster)
        user = _entry(User, "user", file.users, context.user) if context.user else User.model_validate({})
        contexts.append(Context(name, endpoint, user, context.namespace or "default"))
    return contexts


def flatten(contexts: Sequence[Context], folder: Path) -> str:
    """A kubeconfig of these contexts alone, with the certificates that they name in it. Raises `Refused`."""
    sections: dict[str, list[Json]] = {"contexts": [], "clusters": [], "users": []}
    for each in contexts:
        name = each.name
        user = _with_files(each.user, folder, ("client-certificate", "client-key"))
        if each.user.token_file:  # It stays a file, since whoever wrote it renews it.
            user["tokenFile"] = str((folder / each.user.token_file).absolute())
        if each.user.exec and "/" in each.user.exec.command:
            user["exec"]["command"] = str((folder / each.user.exec.command).absolute())
        cluster = _with_files(each.endpoint, folder, ("certificate-authority",))
        context = {"cluster": name, "user": name, "namespace": each.namespace}
        for kind, entry in {"context": context, "cluster": cluster, "user": user}.items():
            sections[f"{kind}s"].append({"name": name, kind: entry})
    return yaml.safe_dump({"current-context": contexts[0].name, **sections})


def read_file(path: Path) -> bytes:
    """Raises `Refused`."""
    return read_small_file(path, f"The file {path}", LARGEST_FILE_BYTES)


def _with_files(section: _Section, folder: Path, fields: Iterable[str]) -> Json:
    entry = section.model_dump(by_alias=True, exclude_defaults=True)
    for field in fields:
        if (filename := entry.pop(field, None)) and f"{field}-data" not in entry:
            entry[f"{field}-data"] = base64.b64encode(read_file(folder / filename)).decode()
    return entry


def _entry(model: type[_Model], kind: str, entries: Sequence[_Named], name: str) -> _Model:
    for entry in entries:
        if entry.name == name:
            return _validated(model, getattr(entry, kind, None) or {}, f"The {kind} '{name[:100]}'")
    known = ", ".join(entry.name[:100] for entry in entries[:10]) or "none"
    raise Refused(f"It has no {kind} '{name[:100]}'. It has: {known}.")


def _validated(model: type[_Model], value: object, subject: str) -> _Model:
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise Refused(f"{subject} is not valid. {describe_error(error)}.") from None
