"""What a task's node groups and a service's replica groups have in common."""

from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from backends.resources import DEFAULT_RESOURCES, ResourcesSpec
from dstackd.core.specs.base import Spec, require_distinct
from dstackd.core.specs.scalars import matching
from dstackd.core.specs.schemas import NULL, NUMBER, Shorthand

# The one group of a run that lists none.
DEFAULT_GROUP_NAME = "0"
MAX_GROUPS = 1_000

_NAME_ADVICE = "A group's name is 1 to 40 lowercase letters, digits and `-`, and does not start with `-`"
_Name = Annotated[str, matching(r"[a-z0-9][a-z0-9-]{0,39}", _NAME_ADVICE), Shorthand(NUMBER, NULL)]


class Group(Spec):
    name: _Name = DEFAULT_GROUP_NAME
    resources: ResourcesSpec = DEFAULT_RESOURCES
    commands: list[str] = []


G = TypeVar("G", bound=Group)


def _name_by_position(groups: Any) -> Any:
    if not isinstance(groups, list):
        return groups
    return [
        group | {"name": str(index)} if isinstance(group, dict) and group.get("name") is None else group
        for index, group in enumerate(groups)
    ]


def _check_names(groups: list[G]) -> list[G]:
    require_distinct((group.name for group in groups), field="name")
    return groups


Groups = Annotated[
    list[G],
    Field(min_length=1, max_length=MAX_GROUPS),
    BeforeValidator(_name_by_position),
    AfterValidator(_check_names),
]


def require_work(group: Group, *, image: str | None, listed: bool) -> None:
    """Refuse a group with nothing to run. An image is enough, as it has a command of its own."""
    if not group.commands and not image:
        subject = f"Group '{group.name}'" if listed else "The configuration"
        raise ValueError(f"{subject} has nothing to run. Set `commands` or `image`")
