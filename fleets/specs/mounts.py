"""The entries of a run's `volumes`. Shorthand: `volume-name:/path` or `/instance/path:/path`."""

from pathlib import PurePosixPath
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from dstackd.core.specs.base import ShorthandSpec, Spec
from dstackd.core.specs.schemas import text_like
from dstackd.core.specs.unions import one_of


def _normalise(text: str) -> str:
    path = PurePosixPath(text)
    if not path.is_absolute() or ".." in path.parts:
        raise ValueError("The path must start with `/` and have no `..` in it")
    return str(path)


def _split(value: Any, *, source_field: str) -> Any:
    if not isinstance(value, str):
        return value
    if value.count(":") != 1:
        raise ValueError("Write a mount as `volume-name:/path` or `/instance/path:/path`")
    source, _, path = value.partition(":")
    return {source_field: source, "path": path}


_AbsolutePath = Annotated[str, AfterValidator(_normalise)]
_Names = Annotated[list[str], Field(min_length=1)]


class VolumeMount(ShorthandSpec):
    """Of several names, the volume that is in the instance's backend and region is mounted."""

    SHORTHAND = (text_like("volume-name:/path"),)

    name: Annotated[str | list[str], one_of(lambda value: _Names if isinstance(value, list) else str)]
    path: _AbsolutePath

    @classmethod
    def expand(cls, value: Any) -> Any:
        return _split(value, source_field="name")

    @property
    def names(self) -> list[str]:
        return [self.name] if isinstance(self.name, str) else self.name


class InstanceMount(ShorthandSpec):
    """If `optional`, the job may also run where the instance's folders cannot be mounted."""

    SHORTHAND = (text_like("/instance/path:/path"),)

    instance_path: _AbsolutePath
    path: _AbsolutePath
    optional: bool = False

    @classmethod
    def expand(cls, value: Any) -> Any:
        return _split(value, source_field="instance_path")


def _choose_mount(value: Any) -> type[Spec]:
    if isinstance(value, str):
        return InstanceMount if "/" in value.partition(":")[0] else VolumeMount
    return InstanceMount if isinstance(value, dict) and "instance_path" in value else VolumeMount


Mount = Annotated[VolumeMount | InstanceMount, one_of(_choose_mount)]
