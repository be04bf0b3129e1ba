"""What a trial runs on: the server's processes, PostgreSQL, Redis, SSH hosts and a stand-in cloud."""

import os
import threading
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

import psycopg2

from tests.chaos.ledgers import mark
from tests.chaos.orders import POOL, RACK, VOLUMES
from tests.chaos.sabotage import copy_source
from tests.support.api import Api
from tests.support.cloud_hosts import LabHosts, point_at
from tests.support.clouds import new_cloud
from tests.support.deployments import TOKEN, Deployment
from tests.support.fleets import SshFleet
from tests.support.lab import Host, Lab
from tests.support.services import Postgres, Redis, free_port
from tests.support.waiting import wait_until

GPUS_PER_HOST = 4
DISK_MIB = 96
CANARY_VOLUME = "canary"


class Server(Deployment):
    """Each process that has a file in `clocks` runs under libfaketime, off by the seconds written there."""

    clocks = {}
    caught_up_at = 0.0  # When time has reached the furthest that a worker's clock has been ahead.

    def add_clocks(self, *names):
        self.clocks = {name: self.folder / f"{name}.clock" for name in names}
        for name in names:
            self.set_clock(name, 0)

    def set_clock(self, name, seconds):
        draft = self.clocks[name].with_suffix(".draft")
        draft.write_text(f"{seconds:+}\n")
        draft.rename(self.clocks[name])

    def launch(self, name):
        own = copy(self)
        if name in self.clocks:
            paths = [str(Path(__file__).with_name("clock")), self.environment.get("PYTHONPATH")]
            own.environment = self.environment | {
                "LD_PRELOAD": str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))),
                "FAKETIME_TIMESTAMP_FILE": str(self.clocks[name]),
                "FAKETIME_CACHE_DURATION": "1",
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
                "FAKETIME_FORCE_MONOTONIC_FIX": "0",  # With it, threads spin while they wait for the GIL.
                "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            }
        return Deployment.launch(own, name)


class Machines(LabHosts):
    """Looks into each cloud machine as it ends, since its end would hide what has leaked."""

    def __init__(self, lab):
        super().__init__(lab)
        self.leftovers = []

    def halt(self, vm):
        found = [f"the volume {disk_id} attached" for disk_id in vm.volumes]
        found += [f"the container of {job_id}" for job_id in self.by_id[vm.id].engine.containers()]
        self.leftovers += [f"Machine {vm.id} ended with {each}." for each in found]
        super().halt(vm)


@dataclass
class Rig:
    server: Server
    urls: list[str]
    postgres: Postgres
    redis: Redis
    rack: list[Host]
    cloud: object | None
    effects: Counter = field(default_factory=Counter)  # What the faults have in fact hit.
    _connection: object = None
    _asking: object = field(default_factory=threading.Lock)

    @property
    def hosts(self):
        return [*self.rack, *(list(self.cloud.hosts.by_id.values()) if self.cloud else ())]

    @property
    def apis(self):
        return [Api.over_http(url, TOKEN) for url in self.urls]

    @property
    def database_url(self):
        return self.server.environment["DSTACKD_DATABASE_URL"]

    def query(self, sql):
        """On one connection, as the trial asks often. It is made anew after a restart of PostgreSQL."""
        with self._asking:
            if self._connection:
                with suppress(psycopg2.OperationalError, psycopg2.InterfaceError):
                    return self._execute(sql)
            self._connection = psycopg2.connect(self.database_url)
            self._connection.autocommit = True
            return self._execute(sql)

    def close(self):
        if self._connection:
            self._connection.close()

    def _execute(self, sql):
        cursor = self._connection.cursor()
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


@contextmanager
def open_rig(folder, postgres, *, hosts, is_short, sabotage=()):
    """The short form has no cloud, and no clocks to skew."""
    with ExitStack() as stack:
        lab, redis, port = stack.enter_context(Lab()), stack.enter_context(Redis()), free_port()
        server = Server.production(folder, postgres, redis, local_blocks=0)
        server.commands |= {"web-2": ["web", "--port", str(port)], "worker-3": ["worker"], "beat-2": ["beat"]}
        if sabotage:
            server.environment["PYTHONPATH"] = str(copy_source(folder / "source", sabotage))
        cloud = None if is_short else stack.enter_context(new_cloud("aws", hosts=Machines(lab)))
        if cloud:
            point_at(server, cloud)
            server.add_clocks("web-2", "worker-3", "beat", "beat-2")
        stack.enter_context(server)
        rack = [_add_host(lab, engine=number % 3 == 0) for number in range(hosts)]
        SshFleet(server.api, RACK).start(*rack, blocks=GPUS_PER_HOST, placement="cluster")
        if cloud:
            _connect(server.api, cloud)
        urls = [server.url, f"http://127.0.0.1:{port}"]
        yield stack.enter_context(closing(Rig(server, urls, postgres, redis, rack, cloud)))


def _add_host(lab, *, engine):
    host = lab.host(engine=engine, disk_mib=DISK_MIB)
    host.add_gpus("nvidia", GPUS_PER_HOST)
    (host.tmp / "ledger").mkdir()
    mark(host)
    for path in (host.tmp / "ledger", host.tmp / "ledger/entries"):
        host.machine.give_to_user(path)
    return host


def _connect(api, cloud):
    def apply(path, configuration):
        api.post(path, {"plan": {"spec": {"configuration": configuration, "profile": {}}}, "force": True})

    api.post("backends/create", cloud.config)
    apply("fleets/apply", {"type": "fleet", "name": POOL, "nodes": "0..6", "idle_duration": 0})
    for name in (*VOLUMES, CANARY_VOLUME):
        volume = {
            "type": "volume",
            "name": name,
            "backend": cloud.TYPE,
            "region": cloud.REGIONS[0],
            "size": 20,
        }
        api.post("volumes/create", {"configuration": volume})
    wait_until(lambda: {it["status"] for it in api.post("volumes/list")} == {"active"}, what="the volumes")
