"""One seeded trial: runs arrive steadily while storms of faults strike, and then the hosts are read."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count, takewhile
from random import Random

import psycopg2

from tests.chaos.evidence import find_violations, witness_statuses
from tests.chaos.faults import draw_storm, list_faults
from tests.chaos.ledgers import Ledgers
from tests.chaos.orders import KINDS, RACK, VOLUMES, Order
from tests.chaos.rig import CANARY_VOLUME, open_rig
from tests.chaos.users import ATTENDED, Users
from tests.support.waiting import wait_until

RUNS_PER_SECOND = 8
SHORT_RUNS_PER_SECOND = 2.5
RUNS_PER_FAULT = 10  # At most.
MOST_ACTIVE = 60  # On a slow machine the runs come more slowly, instead of piling up.
FAULTS_PER_STORM = 7
# How long a storm lasts once all of its faults have struck. At 8 locks have expired, at 12 leases and open
# transactions, and at 25 calls to hosts and to the cloud.
SECONDS = (0.2, 0.5, 1, 1, 2, 3, 3, 8, 12, 25)
SHORT_SECONDS = (1, 10, 0.2)
CALM_SECONDS = 1.5  # Before each storm, so that it finds runs under way.
RESUME_SECONDS = 15
DRAIN_SECONDS = 180


@dataclass
class Result:
    runs: Counter = field(default_factory=Counter)  # By kind.
    faults: Counter = field(default_factory=Counter)
    effects: Counter = field(default_factory=Counter)
    pauses: list[float] = field(default_factory=list)  # From each storm's end until work had resumed.
    violations: list[str] = field(default_factory=list)


def run_trial(
    folder, postgres, *, seed, runs, hosts, is_short=False, only=(), sabotage=(), tell=lambda _: None
):
    """The short form has three storms, fewer kinds of faults and runs, and times nothing."""
    with open_rig(folder, postgres, hosts=hosts, is_short=is_short, sabotage=sabotage) as rig:
        witness_statuses(rig)
        left_out = ("on_cloud", "retried") if is_short else ()
        kinds, random = {kind: share for kind, share in KINDS.items() if kind not in left_out}, Random(seed)
        faults = [
            it for it in list_faults(rig, is_short=is_short) if not only or any(map(it.kind.count, only))
        ]
        trial = _Trial(rig, faults, is_short, tell)
        trial.run([Order.draw(random, number, kinds) for number in range(runs)], Random(f"{seed}/faults"))
        if (result := trial.conclude()).violations:
            postgres.dump(rig.database_url, folder / "database.dump")
        return result


class _Trial:
    def __init__(self, rig, faults, is_short, tell):
        assert faults, "No kind of fault has those words in it."
        self._rig, self._faults, self._is_short, self._tell = rig, faults, is_short, tell
        self._result, self._ledgers = Result(effects=rig.effects), Ledgers()
        self._users = Users(rig, self._ledgers)
        self._clients, self._requests = ThreadPoolExecutor(32), []
        self._attended, self._active, self._numbers = [], set(), count()
        self._is_over = threading.Event()

    def run(self, orders, random):
        with self._clients, ThreadPoolExecutor(2) as pool:
            feeding, attending = pool.submit(self._feed, orders), pool.submit(self._attend)
            try:
                self._blow(random, until=feeding.done)
                feeding.result()
                for request in self._requests:
                    request.result()
                with suppress(TimeoutError):  # The checker names those that hang.
                    wait_until(lambda: not self._attended and not self._unfinished(), timeout=DRAIN_SECONDS)
            finally:
                self._is_over.set()
        attending.result()

    def conclude(self):
        self._tell("Checking")
        result, accepted = self._result, self._users.accepted
        result.runs.update("canary" if order.name.startswith("canary") else order.kind for order in accepted)
        result.violations += [*self._users.surprises, *find_violations(self._rig, accepted, self._ledgers)]
        if self._rig.cloud:
            result.effects["cloud machines launched"] = len(self._rig.cloud.vms)
        return result

    def _feed(self, orders):
        """One service at a time, so that no host is full for long. The others wait their turns."""
        services = []
        for number, order in enumerate(orders):
            while self._is_ahead(number) and not self._is_over.wait(0.1):
                pass
            if self._is_over.wait(1 / (SHORT_RUNS_PER_SECOND if self._is_short else RUNS_PER_SECOND)):
                return
            if order.kind == "service":
                services.append(order)
            else:
                self._submit(order)
            if services and not self._has_service():
                self._submit(services.pop(0))
        for order in services:
            with suppress(TimeoutError):
                wait_until(lambda: self._is_over.is_set() or not self._has_service(), timeout=DRAIN_SECONDS)
            self._submit(order)

    def _is_ahead(self, number):
        if self._is_short:
            return False
        is_crowded = len(self._active) + len(self._requests) - len(self._users.accepted) >= MOST_ACTIVE
        return is_crowded or number >= RUNS_PER_FAULT * self._result.faults.total()

    def _has_service(self):
        return any(order.kind == "service" for order in self._attended)

    def _submit(self, order):
        self._requests.append(self._clients.submit(self._users.submit, order))
        if order.kind in ATTENDED:
            self._attended.append(order)

    def _attend(self):
        while not self._is_over.wait(0.2):
            self._ledgers.read(self._rig.rack)
            accepted = [order for order in list(self._attended) if order in self._users.accepted]
            with suppress(psycopg2.Error):
                self._active = self._unfinished()
                for order in accepted:
                    if order.name not in self._active or self._users.attend(order):
                        self._attended.remove(order)

    def _unfinished(self):
        return {name for (name,) in self._rig.query("SELECT name FROM runs_run WHERE finished_at IS NULL")}

    def _blow(self, random, *, until):
        lengths = (random.choice(SECONDS) for _ in count())
        for seconds in SHORT_SECONDS if self._is_short else takewhile(lambda _: not until(), lengths):
            faults = draw_storm(self._faults, random, FAULTS_PER_STORM)
            self._tell(f"{len(self._users.accepted)} runs; for {seconds} s: {', '.join(map(str, faults))}")
            self._storm(faults, seconds, random)
            self._restart_the_fallen()
            if not self._is_short:
                self._time_recovery(faults)

    def _storm(self, faults, seconds, random):
        self._result.faults.update(fault.kind for fault in faults)
        time.sleep(CALM_SECONDS)
        if any(fault.target == "cloud" for fault in faults):  # So that there are calls to spoil.
            self._submit(Order(f"bait-{next(self._numbers)}", "on_cloud", volume=random.choice(VOLUMES)))
        stacks = {fault: ExitStack() for fault in faults}
        for fault in sorted(faults, key=lambda it: it.target != "cloud"):
            stacks[fault].enter_context(fault.strike())
            time.sleep(random.uniform(0, 0.2))
        time.sleep(seconds)
        for fault in faults:
            if fault.target in ("PostgreSQL", "Redis"):  # First, since no process starts without them.
                stacks[fault].close()
        with ThreadPoolExecutor(len(faults)) as pool:
            if not self._is_short:  # The rest last as long as these, so that the pause counts from each.
                list(pool.map(ExitStack.close, [stacks[it] for it in faults if it.is_slow_to_mend]))
            list(pool.map(ExitStack.close, stacks.values()))

    def _restart_the_fallen(self):
        server = self._rig.server
        for name, process in list(server.processes.items()):
            if process.poll() is not None:
                self._result.violations.append(f"{name} ended by itself, with the status {process.poll()}.")
                server.start(name)

    def _time_recovery(self, faults):
        """Work has resumed when each host has done a new task, and the runs that had exited are final."""
        ended_at, number = time.monotonic(), next(self._numbers)
        names = [f"{RACK}-{each}" for each in range(len(self._rig.rack))]
        canaries = [Order(f"canary-{number}-{name}", "succeeds", instance=name) for name in names]
        if any(fault.target == "cloud" for fault in faults):
            canaries.append(Order(f"canary-{number}-cloud", "on_cloud", volume=CANARY_VOLUME))
        for order in canaries:
            self._submit(order)
        awaited, late = [*canaries, *self._exited()], []
        while awaited and time.monotonic() < ended_at + DRAIN_SECONDS:
            time.sleep(0.2)
            accepted, unfinished = {it for it in awaited if it in self._users.accepted}, self._unfinished()
            late, awaited = awaited, [it for it in awaited if it not in accepted or it.name in unfinished]
        self._result.pauses.append(pause := time.monotonic() - ended_at)
        line = f"Work resumed after {pause:.1f} s, the last being {', '.join(it.name for it in late)}."
        self._tell(line)
        if pause > RESUME_SECONDS:
            self._result.violations.append(f"{line} The faults: {', '.join(map(str, faults))}.")

    def _exited(self):
        """A call to the cloud that a worker has put off waits until the time that its clock showed."""
        self._ledgers.read(self._rig.hosts)
        unfinished, is_cloud_late = self._unfinished(), time.monotonic() < self._rig.server.caught_up_at
        orders = [it for it in list(self._users.accepted) if it.name in unfinished and it.exits]
        orders = [it for it in orders if not it.retries and not (it.volume and is_cloud_late)]
        return [it for it in orders if self._ledgers.printed(it.name) == it.nodes]
