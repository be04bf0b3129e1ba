from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ValidationError, model_validator

from dstackd.core.specs.base import ShorthandSpec
from dstackd.core.specs.references import EntityReference
from dstackd.core.specs.schemas import JsonSchema, or_else
from dstackd.core.specs.unions import one_of, parse_as
from fleets.specs.sizes import MAX_REPLICAS
from runs.specs.base import IMAGE_CHOICES, BaseRunConfiguration, PortMapping
from runs.specs.chat_models import ChatModel
from runs.specs.groups import Groups, require_work
from runs.specs.probes import Probes
from runs.specs.rate_limits import RateLimits
from runs.specs.replica_groups import ReplicaGroup
from runs.specs.scaling import ONE_REPLICA, ReplicaRange, ScalingSpec, check_scaling

_DEFAULT_LOCAL_PORT = 80

# A field of the service, which every group inherits, and the fields that no group may then set.
_CLOSED_TO_GROUPS = {
    "image": ("image", "docker", "python", "nvcc"),
    "docker": ("image", "docker", "python", "nvcc"),
    "python": ("image", "docker", "python"),
    "nvcc": ("image", "docker", "nvcc"),
    "privileged": ("privileged",),
    "spot_policy": ("spot_policy",),
    "reservation": ("reservation",),
}


def _add_local_port(value: Any) -> Any:
    is_bare = type(value) in (int, float) or (isinstance(value, str) and ":" not in value)
    return {"local_port": _DEFAULT_LOCAL_PORT, "container_port": value} if is_bare else value


def _choose_gateway_type(value: Any) -> type:
    # As in the client, text that can be read as yes or no is not a gateway's name.
    try:
        parse_as(bool, value)
    except ValidationError:
        return EntityReference
    return bool


_Gateway = Annotated[bool | EntityReference, one_of(_choose_gateway_type)]
_Https = Annotated[bool | Literal["auto"], one_of(lambda value: str if value == "auto" else bool)]


class ServiceConfiguration(BaseRunConfiguration, ShorthandSpec):
    EXCLUSIVE = IMAGE_CHOICES | {"groups": ("replicas", "scaling", "commands")}

    type: Literal["service"] = "service"
    commands: list[str] = []
    port: Annotated[PortMapping, BeforeValidator(_add_local_port)]
    probes: Probes | None = None

    gateway: _Gateway | None = None
    https: _Https | None = None
    auth: bool = True
    strip_prefix: bool = True
    rate_limits: RateLimits = []
    model: ChatModel | None = None

    replicas: ReplicaRange | None = None
    scaling: ScalingSpec | None = None
    groups: Groups[ReplicaGroup] | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        # Older clients and files list the groups under `replicas`.
        if (
            isinstance(value, dict)
            and isinstance(value.get("replicas"), list)
            and value.get("groups") is None
        ):
            return value | {"groups": value["replicas"], "replicas": None}
        return value

    @classmethod
    def loosen(cls, mapping: JsonSchema) -> None:
        fields = mapping["properties"]
        fields["replicas"] = or_else(fields["replicas"], fields["groups"]["anyOf"][0] | {"deprecated": True})

    @property
    def replica_groups(self) -> list[ReplicaGroup]:
        """The listed groups, or the one that the top-level fields describe."""
        return self.groups or [
            ReplicaGroup.model_construct(
                replicas=self.replicas or ONE_REPLICA,
                scaling=self.scaling,
                resources=self.resources,
                commands=self.commands,
            )
        ]

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        check_scaling(self.replicas or ONE_REPLICA, self.scaling)
        groups = self.replica_groups
        for group in groups:
            self._check_inherited_fields(group)
            require_work(group, image=group.image or self.image, listed=self.uses("groups"))
        if sum(group.router is not None for group in groups) > 1:
            raise ValueError("Several `groups` have a `router`. Keep it in one")
        if (most := sum(group.replicas.max or 0 for group in groups)) > MAX_REPLICAS:
            raise ValueError(f"`groups` have up to {most:,} replicas in all. Use at most {MAX_REPLICAS:,}")
        return self

    def _check_inherited_fields(self, group: ReplicaGroup) -> None:
        for field in filter(self.uses, _CLOSED_TO_GROUPS):
            for rival in _CLOSED_TO_GROUPS[field]:
                if getattr(group, rival) is not None:
                    raise ValueError(
                        f"Group '{group.name}' cannot set `{rival}`, as it inherits the service's `{field}`. "
                        f"Move `{field}` into the groups that need it"
                    )
