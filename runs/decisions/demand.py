"""What a replica asks for."""

import hashlib
from functools import cached_property
from typing import NamedTuple
from uuid import UUID

from backends.matching import OfferFilter
from backends.offers import Place
from backends.resources import ResourcesSpec
from dstackd.core.specs.references import EntityReference
from fleets.decisions.requisitions import Requisition, StoredFeature
from fleets.specs.profile import CreationPolicy, InstanceSelector
from runs.decisions.mounts import Mounts

PORT_VARIABLE = "DSTACKD_PORT"


class Demand(OfferFilter):
    """Replicas with equal demands fit the same hosts, so a pass judges each shape once."""

    resources: ResourcesSpec
    nodes: int = 1
    fleets: list[EntityReference] | None = None
    instances: list[InstanceSelector] | None = None
    creation_policy: CreationPolicy | None = None
    container_fields: list[str] = []  # The fields of the configuration that only a container can honour.
    needs: list[StoredFeature] = []  # Of a rented container.
    runs_own_command: bool = False  # That of its image.
    volumes: list[list[str]] = []  # For each mount, its names as written.
    port: int | None = None  # Of a service.
    takes_any_port: bool = False  # It listens where `PORT_VARIABLE` says.

    @cached_property
    def shape(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()[:32]

    @property
    def may_launch(self) -> bool:
        return self.creation_policy is not CreationPolicy.REUSE and not self.instances

    @cached_property
    def mounts(self) -> Mounts:
        return Mounts.of(self.volumes, self.nodes)

    def requisition(
        self, places: list[list[Place]], disk_kinds: list[list[str]], *, has_hosts: bool = False
    ) -> Requisition:
        wanted = OfferFilter(**{name: getattr(self, name) for name in OfferFilter.model_fields})
        return Requisition(
            wanted=wanted,
            resources=self.resources,
            whole_host=self.nodes > 1,
            places=places,
            disk_kinds=disk_kinds,
            nodes=self.nodes,
            needs=self.needs,
            why_no_containers="cannot join hosts" if has_hosts else self._why_no_containers,
        )

    @property
    def _why_no_containers(self) -> str | None:
        if self.runs_own_command:
            return "cannot run its image's own command: give `commands` or `entrypoint`"
        return None


class Asker(NamedTuple):
    project_name: str
    may_use_local: bool
    fleet_id: UUID | None = None  # Where the run's other replicas are.
