"""What agents say, checked. Users' jobs run beside an agent, so nothing from it is taken on trust."""

import zlib
from contextlib import suppress
from ipaddress import ip_address
from typing import Annotated, Any, Self
from uuid import UUID

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    IPvAnyAddress,
    ValidationError,
    model_validator,
)

from backends.offers import Gpu, Hardware
from backends.resources import CpuArch, GpuVendor
from dstackd.core.specs.scalars import Port
from dstackd.core.text import storable
from fleets.agent.protocol import MAX_CHUNK_BYTES, ProtocolError
from fleets.statuses import Ending, Health

_Amount = Annotated[int, Field(ge=0, lt=2**53)]
_Text = Annotated[str, AfterValidator(storable)]
# Without the scope that IPv6 allows after a `%`, which is any text.
_Address = Annotated[IPvAnyAddress, AfterValidator(lambda address: ip_address(address.packed))]


class Report(BaseModel):
    model_config = ConfigDict(frozen=True)


class GpuFacts(Report):
    vendor: GpuVendor
    name: _Text
    memory_mib: _Amount
    compute_capability: tuple[_Amount, _Amount] | None = None


class HostFacts(Report):
    cpus: Annotated[int, Field(ge=1, le=16384)]
    arch: CpuArch | None
    memory_mib: _Amount
    disk_mib: _Amount
    gpus: Annotated[list[GpuFacts], Field(max_length=256)]
    gpu_driver: _Text | None
    boot_id: Annotated[_Text, Field(max_length=64)]
    addresses: list[_Address]
    user: Annotated[str, Field(pattern=r"^[^\x00-\x1f]{0,255}$")] = ""
    runs_containers: bool
    health: Health
    problems: Annotated[list[_Text], Field(max_length=1000)]

    @property
    def hardware(self) -> Hardware:
        gpus = tuple(Gpu(**dict(gpu)) for gpu in self.gpus)
        return Hardware(self.cpus, self.memory_mib, self.disk_mib, gpus, self.arch)


class Changed(Report):
    host: HostFacts


class Hello(Changed):
    epoch: _Amount


class Retired(Report):
    pass


class Pong(Report):
    pass


class Superseded(Report):
    pass


class Fetch(Report):
    hash: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    offset: _Amount


class WorkloadReport(Report):
    id: UUID


class Pulling(WorkloadReport):
    pass


class Started(WorkloadReport):
    ports: dict[Port, Port] = {}
    door: Annotated[str, Field(pattern=r"^(/proc/[0-9]{1,9}/fd/[0-9]{1,9}/[0-9a-f-]{36}/door)?$")] = ""

    @model_validator(mode="after")
    def _check_door(self) -> Self:
        if self.door and str(self.id) not in self.door:
            raise ValueError("the door is another job's")
        return self


class GpuUsage(Report):
    busy_percent: Annotated[int, Field(ge=0, le=100)] | None
    memory_bytes: _Amount | None


class Sample(Report):
    id: UUID
    cpu_percent: Annotated[int, Field(ge=0, lt=2**31)]
    memory_bytes: _Amount
    working_set_bytes: _Amount
    gpus: Annotated[list[GpuUsage], Field(max_length=256)]


class Samples(Report):
    samples: list[Sample]


class Output(WorkloadReport):
    offset: _Amount
    size: Annotated[int, Field(ge=1, le=MAX_CHUNK_BYTES)]
    payload: bytes

    @property
    def data(self) -> bytes:
        return zlib.decompress(self.payload)

    @model_validator(mode="after")
    def _check_payload(self) -> Self:
        decompressor = zlib.decompressobj()
        with suppress(zlib.error):
            if len(decompressor.decompress(self.payload, self.size + 1)) == self.size and decompressor.eof:
                return self
        raise ValueError("the payload is not that many bytes, compressed")


class Ended(WorkloadReport):
    ending: Ending
    started: bool
    exit_status: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None
    message: _Text


_KINDS = (Hello, Changed, Pulling, Fetch, Started, Output, Ended, Samples, Pong, Superseded, Retired)
_REPORTS: dict[str, type[Report]] = {kind.__name__.lower(): kind for kind in _KINDS}


def read_report(message: dict[str, Any], payload: bytes) -> Report:
    kind = str(message["type"])
    if kind not in _REPORTS:
        raise ProtocolError(f"unknown message {kind[:40]!r}")
    try:
        return _REPORTS[kind].model_validate(message | {"payload": payload})
    except ValidationError as error:
        problem = error.errors()[0]
        raise ProtocolError(f"bad {kind} message at {problem['loc']}: {problem['msg']}") from None
