"""Whether the limits of a tenant and its project let one machine exist.

Not whether any is left of them: that changes with every launch, and a survey is kept for minutes.
"""

from typing import Any

from backends.errors import Fatal, NotAllowed
from backends.nebius.tenant import Tenant
from backends.offers import PriceRow

_MACHINES = "compute.instance.count"
_PREEMPTIBLE_MACHINES = "compute.instance.preemptible.count"
_CPUS_WITHOUT_GPUS = "compute.instance.non-gpu.vcpu"


class Quotas:
    """A limit that Nebius does not tell, as to a service account without a role on the tenant, is none."""

    def __init__(self, tenant: Tenant, region: str) -> None:
        self._tenant, self._region = tenant, region
        self._limits: dict[str, int] = {}
        for holder_id in (tenant.id, tenant.project_in(region)):
            for quota in self._readable("QuotaAllowance", holder_id):
                if quota.spec.region == region and (limit := quota.spec.limit) is not None:
                    self._limits[quota.metadata.name] = min(
                        limit, self._limits.get(quota.metadata.name, limit)
                    )

    def admit(self, row: PriceRow, platform: Any) -> bool:
        if row.spot:
            return self._allow(_PREEMPTIBLE_MACHINES, 1)
        if not self._allow(_MACHINES, 1):
            return False
        if gpus := len(row.hardware.gpus):
            return self._allow(platform.spec.gpu_count_quota_type, gpus) or self._is_reserved(platform)
        return self._allow(_CPUS_WITHOUT_GPUS, row.hardware.cpus)

    def _allow(self, quota: str, amount: int) -> bool:
        return self._limits.get(quota, amount) >= amount

    def _is_reserved(self, platform: Any) -> bool:
        """A machine takes reserved GPUs first, and those count against no quota."""
        return any(
            block.status.region == self._region
            and block.status.current_limit > 0
            and (reserved := block.status.resource_affinity.compute_v1) is not None
            and reserved.platform == platform.metadata.name
            for block in self._readable("CapacityBlockGroup", self._tenant.id)
        )

    def _readable(self, service: str, holder_id: str) -> list[Any]:
        def fetch() -> list[Any]:
            try:
                return self._tenant.api.every(service, parent_id=holder_id)
            except (NotAllowed, Fatal):
                return []

        return self._tenant.memo.get((service, holder_id), fetch)
