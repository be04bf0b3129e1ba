"""One seeded trial: tasks arrive at a steady pace while faults strike, and then the hosts are read."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from itertools import cycle
from random import Random

from tests.chaos import faults
from tests.chaos.checker import Evidence, find_leftovers, find_violations
from tests.chaos.tasks import Task
from tests.support.api import Api, Unavailable, latest
from tests.support.deployments import TOKEN, Deployment
from tests.support.fleets import SshFleet
from tests.support.lab import Lab
from tests.support.ports import free_port
from tests.support.services import Redis
from tests.support.waiting import wait_until

GPUS_PER_HOST = 4
TASKS_PER_SECOND = 3
DRAIN_SECONDS = 180


@dataclass
class Result:
    faults: list[str] = field(default_factory=list)
    violations: list[str] = field(default_factory=list)


def run_trial(folder, postgres, *, seed, tasks, hosts, longest_fault=faults.SECONDS[-1], tell=lambda _: None):
    with ExitStack() as stack:
        lab, redis, port = stack.enter_context(Lab()), stack.enter_context(Redis()), free_port()
        server = Deployment.production(folder, postgres, redis, local_blocks=0)
        server.commands["web-2"] = ["web", "--port", str(port)]
        stack.enter_context(server)
        rack = [lab.host(engine=number % 3 == 0) for number in range(hosts)]
        for host in rack:
            host.add_gpus("nvidia", GPUS_PER_HOST)
        SshFleet(server.api).start(*rack, blocks=GPUS_PER_HOST)
        apis = [server.api, Api.over_http(f"http://127.0.0.1:{port}", TOKEN)]
        random = Random(seed)
        trial = _Trial(apis, rack, [Task.draw(random, number) for number in range(tasks)], tell)
        trial.run(faults.lanes(server, redis, rack), seed, longest_fault)
        trial.check()
        if "Traceback" in server.log():
            trial.result.violations.append("The server's log has a traceback.")
        return trial.result


class _Trial:
    def __init__(self, apis, hosts, tasks, tell):
        self.result = Result()
        self._api, self._apis = apis[0], cycle(apis)
        self._hosts, self._tasks, self._tell = hosts, tasks, tell
        self._runs = {}
        self._is_calm = threading.Event()

    def run(self, lanes, seed, longest_fault):
        with ThreadPoolExecutor(len(lanes) + 1) as pool:
            seconds = [each for each in faults.SECONDS if each <= longest_fault]
            work = [
                pool.submit(self._strike, lane, Random(f"{seed}/{number}"), seconds)
                for number, lane in enumerate(lanes)
            ]
            work.append(pool.submit(self._stop_those_that_wait))
            try:
                self._submit_all()
            finally:
                self._is_calm.set()
        for each in work:
            each.result()
        with suppress(TimeoutError):  # The checker names those that hang.
            wait_until(
                lambda: not self._api.post("/api/runs/list", {"only_active": True}), timeout=DRAIN_SECONDS
            )

    def check(self):
        ledger = self._read_ledgers()
        for task in self._tasks:
            run = self._api.get(self._runs[task.name])
            job = latest(run)
            evidence = Evidence(
                starts=ledger["started", task.name],
                gpus=ledger["took", task.name],
                shared_a_gpu=ledger["shared", task.name] > 0,
                printed_all=ledger["printed", task.name] > 0,
                submissions=len(run["jobs"][0]["job_submissions"]),
                status=job["status"],
                reason=job["termination_reason"],
                exit_status=job["exit_status"],
                log=self._api.logs(run),
            )
            self.result.violations += [f"{task.name} {each}." for each in find_violations(task, evidence)]
        with suppress(TimeoutError):
            wait_until(lambda: not self._leftovers(), timeout=60)
        self.result.violations += self._leftovers()
        SshFleet(self._api).delete()
        with suppress(TimeoutError):
            wait_until(lambda: not self._api.post("fleets/list"))
        used = [host for host in self._hosts if (host.home / ".dstackd-agent").exists()]
        self.result.violations += [f"{host.folder.name} keeps the agent after it has left." for host in used]

    def _leftovers(self):
        found = [f"{host.folder.name} has {each}." for host in self._hosts for each in find_leftovers(host)]
        rows = SshFleet(self._api).instances()
        return found + [f"{row['name']} is not idle." for row in rows if row["status"] != "idle"]

    def _strike(self, lane, random, seconds):
        while not self._is_calm.wait(random.uniform(0.5, 3)):
            duration = random.choice(seconds)
            with random.choice(lane)() as description:
                self.result.faults.append(description)
                self._tell(f"{len(self._runs)} submitted: {description}, then {duration} s")
                self._is_calm.wait(duration)

    def _submit_all(self):
        began = time.monotonic()
        for number, task in enumerate(self._tasks):
            time.sleep(max(0, began + number / TASKS_PER_SECOND - time.monotonic()))
            self._runs[task.name] = self._persist(lambda api, task=task: _submit_once(api, task))
            if task.kind == "withdrawn":
                self._stop(task)

    def _stop_those_that_wait(self):
        waiting = {task for task in self._tasks if task.kind in ("stopped", "aborted")}

        def stop_next():
            ledger = self._read_ledgers()
            for task in [
                task for task in waiting if ledger["printed", task.name] and task.name in self._runs
            ]:
                self._stop(task)
                waiting.remove(task)
            return not waiting

        while not stop_next() and not self._is_calm.wait(0.2):
            pass
        with suppress(TimeoutError):
            wait_until(stop_next, timeout=DRAIN_SECONDS)

    def _stop(self, task):
        self._persist(lambda api: api.stop(self._runs[task.name], abort=task.kind == "aborted") or True)

    def _persist(self, call):
        """As behind a load balancer: a request with no answer, or a 503, goes to the next web process."""

        def attempt():
            with suppress(OSError, HTTPException, Unavailable):
                return call(next(self._apis))

        return wait_until(attempt, timeout=120, what="a web process to answer")

    def _read_ledgers(self):
        paths = [host.tmp / "ledger/entries" for host in self._hosts]
        lines = [line for path in paths if path.exists() for line in path.read_text().splitlines()]
        return Counter(tuple(line.split()) for line in lines)


def _submit_once(api, task):
    """An attempt that got no answer may have been accepted."""
    reply = api.request("runs/get", {"run_name": task.name})
    if reply.status == 503:
        raise Unavailable(reply.message)
    return reply.json if reply.status == 200 else api.submit(task.script, **task.fields)
