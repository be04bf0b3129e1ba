"""A site's replicas, and the requests that they have."""

import time
from collections import Counter
from collections.abc import Container

from .folder import Folder
from .protocol import COUNTED_SECONDS, Site
from .tunnels import Tunnel


class Pool:
    def __init__(self, site: Site) -> None:
        self.site = site
        self.waiting = 0
        self.tunnels: dict[str, Tunnel] = {}
        self._wanted: list[str] = []
        self._counts: Counter[int] = Counter()  # By the second.

    def follow(self, site: Site, folder: Folder) -> None:
        self.site = site
        wanted = {replica["id"]: replica for replica in site["replicas"]}
        for replica_id in wanted.keys() - self.tunnels.keys():
            self.tunnels[replica_id] = Tunnel(folder, wanted[replica_id])
        for replica_id, replica in wanted.items():
            self.tunnels[replica_id].replica = replica
        self._wanted = list(wanted)
        for replica_id in self.tunnels.keys() - wanted.keys():
            if not self.tunnels[replica_id].in_flight:
                self.tunnels.pop(replica_id).close()

    def close(self) -> None:
        self._wanted = []
        for tunnel in self.tunnels.values():
            tunnel.close()

    @property
    def is_ready(self) -> bool:
        return bool(self._usable(besides=()))

    @property
    def is_worth_waiting_for(self) -> bool:
        return self.site["can_wake"] or any(self.tunnels[replica_id].is_new for replica_id in self._wanted)

    def least_busy(self, *, besides: Container[Tunnel]) -> Tunnel | None:
        """Those that are equally busy take turns."""
        self._wanted = self._wanted[1:] + self._wanted[:1]
        return min(self._usable(besides), key=lambda it: (it.is_silent, it.in_flight), default=None)

    def has_prompt(self, *, besides: Container[Tunnel]) -> bool:
        return not all(tunnel.is_silent for tunnel in self._usable(besides))

    def why_none(self) -> str:
        if not self._wanted:
            return (
                self.site["why_unready"] or "No replica has started and passed its probes. See `dstack ps`."
            )
        problems = (self.tunnels[replica_id].problem for replica_id in self._wanted)
        if any(problems):
            return "The gateway cannot reach the hosts of its replicas. Its events say why."
        if any(self.tunnels[replica_id].is_silent for replica_id in self._wanted):
            return "The hosts of its replicas do not answer."
        return "Nothing listens on its replicas' port."

    def count_request(self) -> None:
        second = int(time.monotonic())
        if second not in self._counts:
            self._forget_old_counts()
        self._counts[second] += 1

    def take_count(self) -> int:
        self._forget_old_counts()
        total, self._counts = self._counts.total(), Counter()
        return total

    def _usable(self, besides: Container[Tunnel]) -> list[Tunnel]:
        tunnels = (self.tunnels[replica_id] for replica_id in self._wanted)
        return [tunnel for tunnel in tunnels if tunnel.is_serving and tunnel not in besides]

    def _forget_old_counts(self) -> None:
        for second in [second for second in self._counts if second < time.monotonic() - COUNTED_SECONDS]:
            del self._counts[second]
