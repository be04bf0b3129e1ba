from enum import StrEnum
from typing import Literal

from pydantic import Field

from backends.resources import ResourcesSpec
from dstackd.core.specs.base import Spec
from dstackd.core.specs.env import Env
from fleets.specs.profile import Profile, ProvisioningParams, SpotPolicy
from fleets.specs.sizes import Blocks, FleetNodes
from fleets.specs.ssh import SshConfig


class Placement(StrEnum):
    ANY = "any"
    CLUSTER = "cluster"


class FleetConfiguration(ProvisioningParams):
    """Existing hosts if it has `ssh_config`; otherwise instances that backends launch."""

    type: Literal["fleet"] = "fleet"
    name: str | None = None
    placement: Placement | None = None
    blocks: Blocks = 1
    nodes: FleetNodes | None = None
    resources: ResourcesSpec | None = None
    ssh_config: SshConfig | None = None
    env: Env = Field(default_factory=dict, repr=False)


class FleetSpec(Spec):
    configuration: FleetConfiguration
    configuration_path: str | None = None
    profile: Profile
    autocreated: bool = False

    @property
    def merged_profile(self) -> Profile:
        """The profile under the configuration. By default, a fleet is on-demand and is not retried."""
        merged = self.profile.overridden_by(self.configuration)
        return merged.model_copy(
            update={"spot_policy": merged.spot_policy or SpotPolicy.ON_DEMAND, "retry": merged.retry or False}
        )
