"""Placement groups, which GCP calls compact placement policies."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from backends.capabilities import PlacementGroups
from backends.errors import Exists, Fatal, Missing, Throttled
from backends.gcp.machine_types import can_be_collocated
from backends.gcp.operations import finish
from backends.gcp.project import Project
from backends.offers import Offer
from backends.protocol import SERVER_TAG, Json, Reservation


class GcpPlacementGroups(PlacementGroups):
    project: Project

    def fabrics_of(self, offer: Offer, details: Json, reservation: Reservation | None) -> Sequence[str]:
        # A reservation has its own policy.
        return [""] if reservation is None and can_be_collocated(offer.instance_type) else []

    def create_placement_group(self, region: str, fabric: str, name: str, token: UUID) -> None:
        api = self.project.api
        if (policy := self._policy(region, name)) is None:
            wanted = {
                "name": name,
                "description": self._signature,
                "group_placement_policy": {"collocation": "COLLOCATED"},
            }
            with suppress(Exists):
                finish(
                    api,
                    api.change("ResourcePolicies", "insert", region=region, resource_policy_resource=wanted),
                )
            policy = self._policy(region, name)
        if policy is not None and policy.description != self._signature:
            raise Fatal(f"The placement policy {name} in {region} is not this server's.")
        if policy is None or policy.status != "READY":
            raise Throttled(f"The placement policy {name} is not ready yet.")

    def delete_placement_group(self, region: str, name: str) -> None:
        api, policy = self.project.api, self._policy(region, name)
        if policy is not None and policy.description == self._signature:
            with suppress(Missing):
                finish(api, api.change("ResourcePolicies", "delete", region=region, resource_policy=name))

    @property
    def _signature(self) -> str:
        """A policy takes no labels."""
        return f"{SERVER_TAG}={self.project.mark}"

    def _policy(self, region: str, name: str) -> Any | None:
        return self.project.api.get("ResourcePolicies", region=region, resource_policy=name)
