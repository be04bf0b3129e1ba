from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from backends.resources import Memory
from backends.types import BackendType
from dstackd.core.specs.base import ShorthandSpec, Spec
from dstackd.core.specs.durations import IdleDuration
from dstackd.core.specs.schemas import NULL, JsonSchema
from dstackd.core.specs.tags import Tags
from dstackd.core.specs.unions import tagged

# Older clients have one model for every backend's volumes, and send null for the fields that do not apply.
_FORMERLY_SHARED_FIELDS = ("availability_zone", "size", "volume_id")


class BaseVolumeConfiguration(ShorthandSpec):
    ID_FIELD: ClassVar[str] = "volume_id"
    USER_NAMES_REGIONS: ClassVar[bool] = False  # So one may have any name.

    type: Literal["volume"] = "volume"
    name: str | None = None
    auto_cleanup_duration: IdleDuration = None
    tags: Tags | None = None

    @property
    def options(self) -> dict[str, Any]:
        """For its backend alone."""
        return {}

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            key: item for key, item in value.items() if item is not None or key not in _FORMERLY_SHARED_FIELDS
        }

    @classmethod
    def loosen(cls, mapping: JsonSchema) -> None:
        for name in _FORMERLY_SHARED_FIELDS:
            mapping["properties"].setdefault(name, NULL | {"deprecated": True})


class DiskVolumeConfiguration(BaseVolumeConfiguration):
    """A block device in one zone: a new one of `size`, or the existing one with `volume_id`."""

    backend: Literal[BackendType.AWS, BackendType.GCP]
    region: str
    availability_zone: str | None = None
    size: Memory | None = None
    volume_id: str | None = None


class RunpodVolumeConfiguration(BaseVolumeConfiguration):
    backend: Literal[BackendType.RUNPOD] = BackendType.RUNPOD
    region: str
    # Runpod has no zones. The client takes this field from a file, but never sends it on.
    availability_zone: str | None = Field(default=None, exclude=True)
    size: Memory | None = None
    volume_id: str | None = None


class KubernetesVolumeConfiguration(BaseVolumeConfiguration):
    """A persistent volume claim: a new one of `size`, or the existing one with `claim_name`."""

    ID_FIELD = "claim_name"
    USER_NAMES_REGIONS = True

    backend: Literal[BackendType.KUBERNETES] = BackendType.KUBERNETES
    region: str = ""
    size: Memory | None = None
    claim_name: str | None = None
    storage_class_name: str | None = None
    access_modes: list[str] = ["ReadWriteOnce"]
    read_only: bool = False

    @property
    def volume_id(self) -> str | None:
        return self.claim_name

    @property
    def availability_zone(self) -> None:
        return None

    @property
    def options(self) -> dict[str, Any]:
        return {"storage_class_name": self.storage_class_name, "access_modes": self.access_modes}


class ElasticVolumeConfiguration(BaseVolumeConfiguration):
    """Storage with no region and no fixed size."""

    backend: Literal[BackendType.DAYTONA, BackendType.LIUM]
    volume_id: str | None = None


RegionalVolumeConfiguration = (
    DiskVolumeConfiguration | RunpodVolumeConfiguration | KubernetesVolumeConfiguration
)

VolumeConfiguration = Annotated[
    RegionalVolumeConfiguration | ElasticVolumeConfiguration,
    tagged(
        "backend",
        {
            BackendType.AWS: DiskVolumeConfiguration,
            BackendType.GCP: DiskVolumeConfiguration,
            BackendType.RUNPOD: RunpodVolumeConfiguration,
            BackendType.KUBERNETES: KubernetesVolumeConfiguration,
            BackendType.DAYTONA: ElasticVolumeConfiguration,
            BackendType.LIUM: ElasticVolumeConfiguration,
        },
    ),
]


class VolumeSpec(Spec):
    configuration: VolumeConfiguration
    configuration_path: str | None = None
