"""The `kubernetes` entry of the server's configuration."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from backends.kubernetes.kubeconfig import LARGEST_FILE_BYTES, Context, flatten, read_contexts, read_file
from backends.protocol import BackendConfig
from backends.types import BackendType
from dstackd.core.errors import Refused
from dstackd.core.specs.base import ShorthandSpec, Spec, require_distinct
from dstackd.core.specs.schemas import TEXT

MAX_CONTEXTS = 32


class ProxyJump(Spec):
    hostname: str | None = Field(None, pattern=r"^[A-Za-z0-9_.:-]{1,253}$")
    port: int | None = Field(None, ge=1, le=65535)
    image: str | None = Field(None, pattern=r"^\S{1,500}$")


class ContextConfig(ShorthandSpec):
    """Shorthand: the name."""

    SHORTHAND = (TEXT,)

    name: str = Field(min_length=1, max_length=100)
    proxy_jump: ProxyJump | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Kubeconfig(Spec):
    filename: str | None = None
    data: str | None = Field(None, repr=False, max_length=LARGEST_FILE_BYTES)

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if not self.filename and not self.data:
            raise ValueError("Give the kubeconfig, as `filename` or as `data`")
        return self


class KubernetesConfig(BackendConfig):
    type: Literal[BackendType.KUBERNETES] = BackendType.KUBERNETES
    kubeconfig: Kubeconfig
    contexts: Annotated[list[ContextConfig], Field(min_length=1, max_length=MAX_CONTEXTS)] | None = None
    proxy_jump: ProxyJump | None = None
    namespace: str | None = Field(None, pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")

    @model_validator(mode="after")
    def _check_form(self) -> Self:
        if self.contexts and self.proxy_jump:
            raise ValueError("`proxy_jump` cannot be used with `contexts`. Give each context its own")
        if self.contexts and self.namespace:
            raise ValueError(
                "`namespace` cannot be used with `contexts`. Set it in the kubeconfig's contexts"
            )
        require_distinct((name.lower() for name in self.context_names or ()), field="name")
        try:
            self.read_contexts()
        except Refused as refusal:
            raise ValueError(f"`kubeconfig`: {refusal}") from None
        if self.regions is None:  # They are stored, so that no region is dropped while it has machines.
            self.__dict__["regions"] = self.context_names
        return self

    @property
    def context_names(self) -> list[str] | None:
        return [context.name for context in self.contexts] if self.contexts else None

    @property
    def uses_server_identity(self) -> bool:
        return any(context.uses_server_identity for context in self.read_contexts())

    def read_contexts(self) -> list[Context]:
        """Empty while only a file is named."""
        return read_contexts(self.kubeconfig.data, self.context_names) if self.kubeconfig.data else []

    def with_files_read(self, folder: Path) -> Self:
        """The file's other contexts are left out, or the project's admins could switch to them."""
        filename, text = self.kubeconfig.filename, self.kubeconfig.data
        try:
            if not text:
                path = folder / Path(filename or "").expanduser()
                folder, content = path.parent, read_file(path)
                text = content.decode(json.detect_encoding(content))
            data = flatten(read_contexts(text, self.context_names), folder)
        except Refused as refusal:
            raise Refused(f"`kubeconfig`: {refusal}") from None
        except (RuntimeError, UnicodeDecodeError):  # An unknown user's home.
            raise Refused(f"`kubeconfig.filename` ({filename}) names no text file.") from None
        return self.model_copy(update={"kubeconfig": Kubeconfig(filename=filename, data=data)})
