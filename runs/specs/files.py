"""Configuration files, for those that reach the server without the client."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from dstackd.core.documents import load_yaml
from dstackd.core.specs.unions import parse_as, problem_at, tagged
from fleets.specs.fleet import FleetConfiguration
from fleets.specs.gateway import GatewayConfiguration
from fleets.specs.volume import VolumeConfiguration
from runs.specs.run import RUN_TYPES, RunConfiguration

_TYPES = {
    **RUN_TYPES,
    "fleet": FleetConfiguration,
    "volume": VolumeConfiguration,
    "gateway": GatewayConfiguration,
}


def _refuse_preset(value: Any) -> Any:
    if isinstance(value, dict) and value.get("type") == "preset":
        raise problem_at("type", "dstackd does not support `preset`. Describe the model as a `service`")
    return value


AnyConfiguration = Annotated[
    RunConfiguration | FleetConfiguration | VolumeConfiguration | GatewayConfiguration,
    tagged("type", _TYPES),
    BeforeValidator(_refuse_preset),
]


def parse_configuration(data: bytes) -> AnyConfiguration:
    """Read a `.dstack.yml` file. Raises `MalformedDocument`, or pydantic's `ValidationError`."""
    configuration: AnyConfiguration = parse_as(AnyConfiguration, load_yaml(data))
    return configuration
