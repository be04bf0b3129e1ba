"""What Runpod has to rent now, and whether the account can pay."""

from dataclasses import dataclass
from typing import NamedTuple

from backends.errors import NotAllowed
from backends.offers import Hardware
from backends.protocol import Json
from backends.resources import GpuVendor
from backends.runpod.api import RunpodApi
from backends.runpod.config import ANY_COUNTRY, is_community

LEAST_CUDA_VERSION = "12.8"  # As the price catalogue and the default image have it.


def cloud_of(region: str) -> str:
    return "COMMUNITY" if is_community(region) else "SECURE"


def needs_cuda(hardware: Hardware) -> bool:
    return any(gpu.vendor is GpuVendor.NVIDIA for gpu in hardware.gpus)


@dataclass(frozen=True)
class Supply:
    """Of one GPU type or CPU flavour."""

    unit_price: float | None = None  # In dollars an hour, for one GPU or CPU.
    is_in_stock: bool = False
    data_centres: tuple[str, ...] = ()  # Those that have it in stock.

    def reaches(self, region: str) -> bool:
        if region == ANY_COUNTRY:
            return self.is_in_stock
        return bool(self.data_centres) if is_community(region) else region in self.data_centres


class Question(NamedTuple):
    """One request to Runpod's catalogue, which answers for every type at once."""

    path: str
    query: tuple[tuple[str, object], ...]

    @classmethod
    def about(cls, hardware: Hardware, region: str, *, product: str = "POD") -> "Question":
        if not hardware.gpus:
            return cls("cpus", (("product", product), ("vcpuCount", hardware.cpus)))
        query = {"product": product, "cloud": cloud_of(region), "count": len(hardware.gpus)}
        if needs_cuda(hardware):
            query["minCudaVersion"] = LEAST_CUDA_VERSION
        if is_community(region) and region != ANY_COUNTRY:
            query["countryCodes"] = region
        return cls("gpus", tuple(query.items()))

    def ask(self, api: RunpodApi) -> dict[str, Supply]:
        query = dict(self.query)
        types = api.get(f"/catalog/{self.path}", include="AVAILABILITY", **query)[self.path]
        rate = str(query["cloud"]).lower() if "cloud" in query else "securePerVcpu"
        return {
            kind["id"]: Supply(
                kind["price"].get(rate),
                _is_in_stock(kind),
                tuple(centre["id"] for centre in kind.get("dataCenters") or () if _is_in_stock(centre)),
            )
            for kind in types
        }


def _is_in_stock(entry: Json) -> bool:
    return entry.get("availability") not in (None, "NONE")


def data_centres(api: RunpodApi) -> dict[str, Json]:
    return {centre["id"]: centre for centre in api.get("/catalog/datacenters")["dataCenters"]}


def credit(api: RunpodApi) -> float | None:
    """In dollars. None if the account is billed afterwards. Raises `NotAllowed` without `billing:read`."""
    billing = api.get("/billing/balance")
    return billing["balanceAmount"] if billing["billingMode"] == "PREPAID" else None


def is_out_of_credit(api: RunpodApi) -> bool:
    try:
        left = credit(api)
    except NotAllowed:  # Then only a launch tells.
        return False
    return left is not None and left <= 0
