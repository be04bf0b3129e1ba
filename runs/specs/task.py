from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fleets.specs.sizes import MAX_NODES
from runs.specs.base import IMAGE_CHOICES, BaseRunConfiguration, PortMapping
from runs.specs.groups import Group, Groups, require_work

_NodeCount = Annotated[int, Field(ge=1, le=MAX_NODES)]


class NodeGroup(Group):
    nodes: _NodeCount = 1
    ports: list[PortMapping] = []


class TaskConfiguration(BaseRunConfiguration):
    EXCLUSIVE = IMAGE_CHOICES | {"groups": ("nodes", "commands", "ports", "entrypoint")}

    type: Literal["task"] = "task"
    commands: list[str] = []
    ports: list[PortMapping] = []
    nodes: _NodeCount | None = None
    groups: Groups[NodeGroup] | None = None

    @property
    def node_groups(self) -> list[NodeGroup]:
        """The listed groups, or the one that the top-level fields describe."""
        return self.groups or [
            NodeGroup.model_construct(
                nodes=self.nodes or 1, resources=self.resources, commands=self.commands, ports=self.ports
            )
        ]

    @property
    def node_count(self) -> int:
        return sum(group.nodes for group in self.groups) if self.groups else self.nodes or 1

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        for group in self.node_groups:
            require_work(group, image=self.image, listed=self.uses("groups"))
        if self.node_count > MAX_NODES:
            raise ValueError(f"`groups` have {self.node_count:,} nodes in all. Use at most {MAX_NODES:,}")
        return self
