"""The parts of a service that differ in what they run, or on what."""

from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from dstackd.core.specs.base import ExclusiveSpec, ShorthandSpec, Spec
from dstackd.core.specs.schemas import JsonSchema, Shorthand
from fleets.specs.profile import SpotPolicy
from runs.specs.base import IMAGE_CHOICES, PythonVersion
from runs.specs.groups import Group
from runs.specs.scaling import ONE_REPLICA, ReplicaRange, ScalingSpec, check_scaling


class RouterType(StrEnum):
    SMG = "sglang"  # Files may say `smg`; the wire has kept the older name.
    DYNAMO = "dynamo"


class Router(Spec):
    type: Annotated[
        RouterType,
        BeforeValidator(lambda value: RouterType.SMG if value == "smg" else value),
        Shorthand({"const": "smg"}),
    ] = RouterType.SMG


class ReplicaGroup(Group, ShorthandSpec, ExclusiveSpec):
    """From `image` down, a field that is None takes the service's value."""

    EXCLUSIVE = IMAGE_CHOICES

    replicas: ReplicaRange
    scaling: ScalingSpec | None = None
    router: Router | None = None

    image: str | None = None
    python: PythonVersion | None = None
    nvcc: bool | None = None
    docker: bool | None = None
    privileged: bool | None = None
    spot_policy: SpotPolicy | None = None
    reservation: str | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        # `count` is the older name of `replicas`.
        if not isinstance(value, dict) or "count" not in value:
            return value
        fields = dict(value)
        fields.setdefault("replicas", fields.pop("count"))
        return fields

    @classmethod
    def loosen(cls, mapping: JsonSchema) -> None:
        del mapping["required"]
        mapping["properties"]["count"] = mapping["properties"]["replicas"] | {"deprecated": True}

    @model_validator(mode="after")
    def _check_group(self) -> Self:
        check_scaling(self.replicas, self.scaling)
        if self.docker and self.privileged is False:
            raise ValueError("`docker` needs a privileged container. Remove `privileged: false`")
        if self.router is not None and self.replicas != ONE_REPLICA:
            raise ValueError("A group with a `router` has exactly one replica. Set `replicas: 1`")
        return self
