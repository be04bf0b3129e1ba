from typing import Annotated, Any

from dstackd.core.specs.base import ShorthandSpec
from dstackd.core.specs.scalars import matching
from dstackd.core.specs.schemas import NUMBER, text_like

_ADVICE = "Write a reference as `name` or `project/name`"
_Part = Annotated[str, matching(r"[^/]+", _ADVICE)]


class EntityReference(ShorthandSpec):
    """Names a fleet or a gateway. Without `project`, it is in the project of whatever refers to it."""

    SHORTHAND = (text_like("name", "project/name"), NUMBER)

    project: _Part | None = None
    name: _Part

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str) and "/" in value:
            project, _, name = value.partition("/")
            if not project or not name or "/" in name:
                raise ValueError(_ADVICE)
            return {"project": project, "name": name}
        return {"name": value} if isinstance(value, str | int | float) else value

    def __str__(self) -> str:
        return self.name if self.project is None else f"{self.project}/{self.name}"
