from typing import Annotated, Any, Literal

from pydantic import Field

from backends.types import BackendType
from dstackd.core.specs.base import ShorthandSpec, Spec
from dstackd.core.specs.scalars import NonEmptyText
from dstackd.core.specs.schemas import NULL, JsonSchema
from dstackd.core.specs.tags import Tags
from dstackd.core.specs.unions import problem_at, tagged
from fleets.specs.sizes import MAX_REPLICAS


class LetsEncryptCertificate(Spec):
    type: Literal["lets-encrypt"] = "lets-encrypt"


class AcmCertificate(Spec):
    type: Literal["acm"] = "acm"
    arn: str


class GcpCertificate(Spec):
    type: Literal["gcp-cm"] = "gcp-cm"
    name: str


Certificate = Annotated[
    LetsEncryptCertificate | AcmCertificate | GcpCertificate,
    tagged("type", {"lets-encrypt": LetsEncryptCertificate, "acm": AcmCertificate, "gcp-cm": GcpCertificate}),
]


class LoadBalancer(Spec):
    type: Literal["alb"] = "alb"


class GatewayConfiguration(ShorthandSpec):
    type: Literal["gateway"] = "gateway"
    name: str | None = None
    default: bool | None = None
    backend: BackendType
    region: str
    instance_type: NonEmptyText | None = None
    domain: str | None = None
    public_ip: bool = True
    load_balancer: LoadBalancer | None = None
    certificate: Certificate | None = LetsEncryptCertificate.model_construct()
    replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS)] | None = None
    tags: Tags | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        # Older clients always send `router`, which has since moved to services.
        if not isinstance(value, dict) or "router" not in value:
            return value
        if value["router"] is not None:
            raise problem_at(
                "router", "A gateway cannot have a router. Set it on a replica group of the service"
            )
        return {key: item for key, item in value.items() if key != "router"}

    @classmethod
    def loosen(cls, mapping: JsonSchema) -> None:
        mapping["properties"]["router"] = NULL | {"deprecated": True}


class GatewaySpec(Spec):
    configuration: GatewayConfiguration
    configuration_path: str | None = None
