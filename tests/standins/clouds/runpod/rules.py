"""The shapes that Runpod's REST API v2 accepts, as far as the stand-in acts on them. Others get a 422."""

import json
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from tests.standins.clouds.base import Response

Name = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1)]
Tier = Literal["SECURE", "COMMUNITY"]


class Problem(Exception):
    def __init__(self, status, detail, errors=(), headers=()):
        content = {"title": "Error", "status": status, "detail": detail}
        body = json.dumps(content | ({"errors": errors} if errors else {})).encode()
        self.response = Response(status, body, {"Content-Type": "application/problem+json", **dict(headers)})


def require(condition, detail, status=400):
    if not condition:
        raise Problem(status, detail)


class Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=to_camel, defer_build=True)

    @classmethod
    def read(cls, given):
        """A body's bytes, or a query's mapping."""
        try:
            if isinstance(given, bytes):
                return cls.model_validate_json(given, strict=True)
            return cls.model_validate(given)
        except ValidationError as error:
            flaws = [f"{'.'.join(map(str, it['loc']))}: {it['msg']}" for it in error.errors()]
            raise Problem(422, "Request validation failed.", flaws) from None


class Mount(Shape):
    volume_id: str
    path: Name


class PodMounts(Shape):
    network: list[Mount] = Field([], max_length=4)


class ClusterMounts(Shape):
    network: list[Mount] = Field([], max_length=1)


class Container(Shape):
    name: Name
    image: str
    entrypoint: list[str] = []
    cmd: list[str] = []
    disk: Count = 20
    env: dict[str, str] = {}
    ports: list[Annotated[str, Field(pattern=r"^\d+/(tcp|http)$")]] = []
    registry: str | None = None
    data_center_ids: list[str] = []


class Gpu(Shape):
    id: str
    count: Count = 1
    min_cuda_version: str = Field("", pattern=r"^\d+\.\d+$")
    min_ram_per_gpu: Count = 1
    min_vcpu_count_per_gpu: Count = 1


class Cpu(Shape):
    id: Name
    vcpu_count: int = Field(ge=2)


class NewPod(Container):
    cloud: Tier = "SECURE"
    gpu: Gpu = None
    cpu: Cpu = None
    mounts: PodMounts = Field(default_factory=PodMounts)


class Compute(Shape):
    gpu_type_id: Name
    gpu_count_per_pod: Count
    pod_count: int = Field(ge=2, le=250)


class NewCluster(Container):
    type: Literal["APPLICATION", "TRAINING", "SLURM", "RAY"]
    compute: Compute
    mounts: ClusterMounts = Field(default_factory=ClusterMounts)


class NewLogin(Shape):
    name: Name = Field(max_length=191)
    username: Name = Field(max_length=191)
    password: Name = Field(max_length=16384)


class NewVolume(Shape):
    name: Name
    size: int = Field(ge=10, le=4096)
    data_center: Name
    type: Literal["STANDARD", "HIGH_PERFORMANCE"] = "STANDARD"


class Paging(Shape):
    limit: int = Field(1000, ge=1, le=1000)
    cursor: str = Field("after-0", pattern=r"^after-\d+$")


class PodPaging(Paging):
    include_cluster_pods: Literal["true", "false"] = "false"


class Logs(Shape):
    tail: int = Field(100, ge=0, le=5000)


class GpuQuery(Shape):
    include: Literal["AVAILABILITY"]
    product: Literal["POD", "CLUSTER", "SERVERLESS"]
    cloud: Tier = "SECURE"
    count: Count = 1
    country_codes: str = Field("", pattern=r"^[A-Z]{2}(,[A-Z]{2})*$")
    min_cuda_version: str = Field("", pattern=r"^\d+(\.\d+)?$")


class CpuQuery(Shape):
    include: Literal["AVAILABILITY"]
    product: Literal["POD", "SERVERLESS"]
    vcpu_count: int = Field(2, ge=2)
