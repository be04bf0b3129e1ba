"""Placement groups, which on Nebius are GPU clusters: machines on one InfiniBand fabric."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from backends.capabilities import PlacementGroups
from backends.errors import Exists, Fatal, Missing, Throttled
from backends.nebius.failures import raise_if_failed
from backends.nebius.tenant import Tenant
from backends.offers import Offer
from backends.protocol import Json, Reservation


class NebiusPlacementGroups(PlacementGroups):
    tenant: Tenant

    def fabrics_of(self, offer: Offer, details: Json, reservation: Reservation | None) -> Sequence[str]:
        return list(details.get("fabrics", ()))

    def create_placement_group(self, region: str, fabric: str, name: str, token: UUID) -> None:
        api, project_id = self.tenant.api, self.tenant.project_in(region)
        if (cluster := api.named("GpuCluster", project_id, name)) is None:
            metadata = {"parent_id": project_id, "name": name, "labels": self.tenant.labels(token, {})}
            with suppress(Exists):
                spec = {"infiniband_fabric": fabric}
                raise_if_failed(api.call("GpuCluster", "Create", key=token, metadata=metadata, spec=spec))
            cluster = api.named("GpuCluster", project_id, name)
        if cluster is not None and not self.tenant.owns(cluster):
            raise Fatal(f"The GPU cluster {name} in {region} is not this server's.")
        if cluster is None or cluster.status.reconciling:
            raise Throttled(f"The GPU cluster {name} is not ready yet.")

    def delete_placement_group(self, region: str, name: str) -> None:
        if (cluster := self._own_cluster(region, name)) is None:
            return
        if members := list(cluster.status.instances):
            raise Fatal(f"The GPU cluster {name} still has {', '.join(members[:5])}.")
        with suppress(Missing):
            raise_if_failed(self.tenant.api.call("GpuCluster", "Delete", id=cluster.metadata.id))
        if self._own_cluster(region, name) is not None:
            raise Throttled(f"The GPU cluster {name} is being deleted.")

    def _own_cluster(self, region: str, name: str) -> Any | None:
        tenant = self.tenant
        found = tenant.in_each_project(
            region, lambda project_id: tenant.api.named("GpuCluster", project_id, name)
        )
        return next((it for it in found if it is not None and tenant.owns(it)), None)
