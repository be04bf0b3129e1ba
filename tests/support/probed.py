"""Services whose replicas do as files tell them, and note every request."""

import json
from pathlib import Path

from tests.support.api import latest
from tests.support.fleets import SMALL
from tests.support.ports import free_ports
from tests.support.waiting import wait_until

_REPLICA = Path(__file__).with_name("probed_replica.py").read_text()


def probe(url="/health", **fields):
    return {"type": "http", "url": url, "interval": 1, **fields}


class Probed:
    """The replicas see `folder` as `inside`."""

    def __init__(self, api, folder, *, name="probed", inside=None):
        self.api, self.folder, self.name, self._inside = api, folder, name, inside or folder
        self.port = free_ports(8)  # Several servers run side by side on the one loopback address.

    def configuration(self, *probes, version="v1", env=None, **fields):
        return {
            "type": "service",
            "name": self.name,
            "commands": [f'exec python3 -ISc "$REPLICA" {self._inside} {version} $DSTACKD_PORT'],
            "env": {"REPLICA": _REPLICA, **(env or {})},
            "port": self.port,
            "probes": list(probes),
            "resources": SMALL,
            **fields,
        }

    def apply(self, *probes, **fields):
        spec = {"run_name": self.name, "configuration": self.configuration(*probes, **fields)}
        self.api.post("runs/apply", {"plan": {"run_spec": spec}, "force": True})

    def get(self):
        return self.api.find(self.name)

    def replica(self, num=0):
        return latest(self.get(), num)

    def streaks(self, num=0):
        return [result["success_streak"] for result in self.replica(num)["probes"]]

    def order(self, who, behaviour):
        """`who` is a job's id, or a version."""
        (self.folder / "draft").write_text(behaviour)
        (self.folder / "draft").rename(self.folder / who)

    def requests(self, **wanted):
        log = self.folder / "requests"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [request for request in map(json.loads, lines) if wanted.items() <= request.items()]

    def wait_for_requests(self, number, **wanted):
        wait_until(lambda: len(self.requests(**wanted)) >= number, what=f"{number} requests with {wanted}")
        return self.requests(**wanted)

    def events(self, saying):
        return [event for event in self.api.events(within_runs=[self.get()["id"]]) if saying in event]

    def wait_until_registered(self, times=1):
        wait_until(lambda: len(self.events("Replica is registered")) >= times, what="a registration")
