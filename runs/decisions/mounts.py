"""Where a replica's network volumes let it run."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from uuid import UUID

from backends.offers import Place
from fleets.decisions.volumes import VolumeFacts
from runs.interpolation import fill

Volumes = Mapping[str, VolumeFacts]


def volume_name(template: str, job_num: int) -> str:
    return fill(template, {"dstack.job_num": str(job_num), "dstack.node_rank": str(job_num)})


@dataclass(frozen=True)
class Mounts:
    """For each node and each of its mounts, the names of the volumes that may go there."""

    by_node: Sequence[Sequence[Sequence[str]]] = ()

    @classmethod
    def of(cls, templates: Sequence[Sequence[str]], nodes: int) -> "Mounts":
        return cls(
            [[[volume_name(name, node) for name in mount] for mount in templates] for node in range(nodes)]
            if templates
            else ()
        )

    @cached_property
    def names(self) -> list[str]:
        return [name for mount in self._mounts() for name in mount]

    def places(self, volumes: Volumes, *, only_free: bool = False) -> list[list[Place]]:
        """A host must be in one of each list. Every name must be known."""
        usable = (
            [volumes[name] for name in mount if not (only_free and volumes[name].instance_id)]
            for mount in self._mounts()
        )
        return [list(each) for each in dict.fromkeys(tuple(map(place_of, mount)) for mount in usable)]

    def disk_kinds(self, volumes: Volumes) -> list[list[str]]:
        """A host must be able to attach one of each list."""
        kinds = (tuple(volumes[name].disk_kind for name in mount) for mount in self._mounts())
        return [list(each) for each in dict.fromkeys(kinds)]

    def at(self, place: Place, volumes: Volumes) -> list[list[VolumeFacts]]:
        """What each node mounts there."""
        return [
            [volumes[name] for mount in node for name in mount if place_of(volumes[name]) == place]
            for node in self.by_node
        ]

    def can_go_to(self, host_id: UUID, place: Place, volumes: Volumes) -> bool:
        """Jobs on one instance may share a volume."""
        return all(
            volume.instance_id in (None, host_id) and not volume.is_detaching
            for node in self.at(place, volumes)
            for volume in node
        )

    def mountable(self, places: Sequence[Sequence[Place]], volumes: Volumes) -> dict[str, VolumeFacts]:
        """Those that a new container may need, which is to be in one of each list of `places`."""
        named = (volumes[name] for name in self.names if volumes[name].is_for_containers)
        return {it.name: it for it in named if all(place_of(it) in each for each in places)}

    def promised_to(self, host_id: UUID, volumes: Volumes) -> dict[str, VolumeFacts]:
        """For a host whose place is not certain yet, and which may therefore get any of them."""
        named = (volumes[name] for name in self.names if name in volumes)
        return {
            it.name: replace(it, instance_id=host_id) for it in named if not (it.instance_id or it.is_shared)
        }

    def why_impossible(self, volumes: Volumes) -> str | None:
        """What no amount of waiting would mend."""
        for name in self.names:
            if name not in volumes:
                return f"Volume '{name}' does not exist"
            if volumes[name].is_failed:
                return f"Volume '{name}' {volumes[name].trouble}"
        if twice := self._mounted_twice(volumes):
            return (
                f"Volume '{twice}' can be mounted only once, on one node. "
                "To give each node its own, put `${{ dstack.node_rank }}` in the name"
            )
        regions = [
            [(volumes[name].backend, volumes[name].region) for name in mount] for mount in self._mounts()
        ]
        if any(len(set(mount)) < len(mount) for mount in regions):
            return "The volumes of one mount must each be in another backend or region"
        if (
            self.names
            and not self.why_not_ready(volumes)
            and not set.intersection(*map(set, self.places(volumes)))
        ):
            return (
                "The volumes cannot be attached together: no one zone has a volume for every mount and node"
            )
        return None

    def why_not_ready(self, volumes: Volumes) -> str | None:
        troubled = (volumes[name] for name in self.names if volumes[name].trouble)
        return next((f"Volume '{volume.name}' {volume.trouble}" for volume in troubled), None)

    def _mounted_twice(self, volumes: Volumes) -> str | None:
        """Whether nodes can share a volume is known only once it is active."""
        for name, count in Counter(self.names).items():
            volume = volumes[name]
            may_be_shared = volume.is_shared or (volume.is_for_containers and volume.trouble)
            if may_be_shared:
                count = max(sum(mount.count(name) for mount in node) for node in self.by_node)
            if count > 1:
                return name
        return None

    def _mounts(self) -> Iterator[Sequence[str]]:
        return (mount for node in self.by_node for mount in node)


def place_of(volume: VolumeFacts) -> Place:
    return volume.backend, volume.region, volume.zone or None
