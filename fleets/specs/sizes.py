"""How large things may get: the nodes of a fleet or a task, replicas, and the blocks of an instance."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from backends.resources import Range
from dstackd.core.specs.base import ShorthandSpec
from dstackd.core.specs.scalars import PositiveCount
from dstackd.core.specs.schemas import NULL, JsonSchema, or_else
from dstackd.core.specs.unions import one_of

MAX_NODES = 1_000
MAX_REPLICAS = 1_000

_NodeCount = Annotated[int, Field(ge=0, le=MAX_NODES)]


def _choose_blocks_type(value: Any) -> Any:
    return Literal["auto"] if isinstance(value, str) and value.isalpha() else PositiveCount


Blocks = Annotated[int | Literal["auto"], one_of(_choose_blocks_type)]


class FleetNodes(ShorthandSpec):
    """A fleet starts with `target` instances, and stays between `min` and `max`. Shorthand: a range."""

    SHORTHAND = Range.SHORTHAND

    min: _NodeCount
    target: _NodeCount
    max: _NodeCount | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        fields = dict(Range.expand(value))
        if fields.get("min") is None:
            fields["min"] = 0
        if fields.get("target") is None:
            fields["target"] = fields["min"]
        return fields

    @classmethod
    def loosen(cls, mapping: JsonSchema) -> None:
        for name in mapping.pop("required"):
            mapping["properties"][name] = or_else(mapping["properties"][name], NULL)

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.target < self.min or (self.max is not None and self.max < self.target):
            raise ValueError("The numbers are out of order. Keep `min` <= `target` <= `max`")
        return self

    @model_serializer(mode="wrap")
    def _omit_implied_target(self, dump: SerializerFunctionWrapHandler) -> dict[str, int | None]:
        fields: dict[str, int | None] = dump(self)
        if self.target == self.min:  # As the client does.
            fields.pop("target", None)
        return fields
