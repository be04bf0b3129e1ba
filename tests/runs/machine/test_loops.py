"""Users, hosts and time do anything in any order, while each loop runs late, twice, stale or not at all."""

import os
import sys
import uuid
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from types import SimpleNamespace
from unittest import mock

from django.db import connection, transaction
from django.utils import timezone
from hypothesis import Phase
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from dstackd.core.changes import Conflict
from fleets.instance_reconciler import due_instance_ids, reconcile_instance
from fleets.models import Allocation, Instance, Link
from runs.models import Job, Run
from runs.queue import waiting_project_ids
from runs.reconciler import due_run_ids, reconcile_run
from tests.runs.machine.hosts import GPUS, Host
from tests.runs.machine.invariants import check_invariants
from tests.support.estate import Estate
from tests.support.fuzzing import DEPTH, fuzzed
from tests.support.passes import schedule_project

MAX_ACTIVE = 5  # More would only lengthen the queue.
PATIENT = {"duration": "52w"}
PREEMPTIBLE = {"dstackd-preemptible": "true"}
PASSED = [{"successes": 1, "failures": 0, "problem": ""}]
ROUND = ("schedule", "sync", "follow_runs")

PICK = st.integers(0, 11)  # Of whatever there is by then, so that what is drawn never depends on the state.
PRIORITY = st.sampled_from([0, 50, 100])
REPLICAS = st.sampled_from([2, 1, 3])
USUAL = {
    "priority": PRIORITY,
    "retry": st.sampled_from([PATIENT, {"duration": "1m"}, False]),
    "resources": st.fixed_dictionaries({"gpu": st.integers(1, GPUS)}),
}
TASK = USUAL | {
    "type": st.just("task"),
    "tags": st.sampled_from([PREEMPTIBLE, None]),
    "max_duration": st.sampled_from([None, 100]),
}
CLUSTER = {
    "nodes": st.just(2),
    "resources": st.just({"gpu": GPUS}),
    "startup_order": st.sampled_from(["any", "master-first", "workers-first"]),
    "stop_criteria": st.sampled_from(["all-done", "master-done"]),
}
SERVICE = USUAL | {"type": st.just("service"), "port": st.just(8000), "replicas": REPLICAS}
CONFIGURATION = st.one_of(*map(st.fixed_dictionaries, (TASK, TASK | CLUSTER, SERVICE)))
LOOP = st.sampled_from([*ROUND, "follow_instances", "probe", "follow_every_run"])
LOOPS = st.lists(LOOP, max_size=4) | st.just((*ROUND, "probe"))
DEEDS = []


def deed(**arguments):
    """All deeds share one rule. Hypothesis would leave most rules out of each example, and there are few."""

    def register(method):
        DEEDS.append(st.tuples(st.just(method.__name__), st.fixed_dictionaries(arguments)))
        return method

    return register


def picked(rows, pick):
    return [rows[pick % len(rows)]] if rows else []


class Loops(RuleBasedStateMachine):
    def __init__(self, api, project):
        super().__init__()
        self.api, self.estate = api, Estate(project)
        self.configurations, self.stopped = {}, set()
        self.moment = datetime(2031, 1, 1, tzinfo=UTC)

        # Neither a stall nor the order of random ids may change what an example does.
        prefix, serial = os.urandom(10), count()
        ordered = SimpleNamespace(urandom=lambda _: prefix + next(serial).to_bytes(6))
        self.stack = ExitStack()
        self.stack.enter_context(mock.patch.object(uuid, "os", ordered))
        self.stack.enter_context(mock.patch.object(timezone, "now", self.tick))
        self.stack.enter_context(transaction.atomic())
        self.stack.callback(transaction.set_rollback, True)

        self.link = Link.objects.create(seen_at=datetime.max.replace(tzinfo=UTC))
        self.hosts = [Host(self.estate, self.link) for _ in range(2)]

    def tick(self):
        self.moment += timedelta(milliseconds=1)
        return self.moment

    # The loops. No nudge is delivered: each finds its work as its sweep does.

    def let_run(self, loops):
        for loop in loops:
            getattr(self, loop)()
        check_invariants()

    def schedule(self):
        for project_id in waiting_project_ids():
            schedule_project(project_id, now=self.tick())

    def follow_runs(self):
        for run_id in sorted(due_run_ids(self.tick())):
            reconcile_run(run_id, now=self.tick())

    def follow_every_run(self):
        for run_id in Run.objects.order_by("id").values_list("id", flat=True):
            reconcile_run(run_id, now=self.tick())

    def follow_instances(self):
        for instance_id in sorted(due_instance_ids(self.tick())):
            reconcile_instance(instance_id, now=self.tick())

    def sync(self):
        for host in self.hosts:
            host.sync()

    def probe(self):
        Job.objects.exclude(probe_due_at=None).update(probe_results=PASSED)

    # Users.

    def ask(self, path, body):
        """Say whether it is granted."""
        reply = self.api.request(path, body)
        assert reply.status in (200, 400), reply.content
        return reply.status == 200

    def active(self):
        return list(Run.objects.unfinished().order_by("id").values_list("name", flat=True))

    def apply(self, name, configuration):
        plan = {"run_spec": {"run_name": name, "configuration": configuration}}
        if self.ask("runs/apply", {"plan": plan, "force": True}):
            self.configurations[name] = configuration

    def add_run(self, configuration):
        if len(self.active()) < MAX_ACTIVE:
            self.apply(name := f"run-{len(self.configurations)}", configuration | {"commands": ["first"]})
            assert name in self.configurations

    def stop_runs(self, names, *, abort):
        assert self.ask("runs/stop", {"runs_names": names, "abort": abort})
        self.stopped.update(names)

    @initialize(configurations=st.lists(CONFIGURATION, min_size=2, max_size=3))
    def begin(self, configurations):
        for configuration in configurations:
            self.add_run(configuration)
        self.let_run(ROUND)

    @deed(configuration=CONFIGURATION)
    def submit(self, configuration):
        self.add_run(configuration)

    @deed(pick=PICK, abort=st.booleans(), configuration=CONFIGURATION)
    def stop_one_and_submit_another(self, pick, abort, configuration):
        self.stop_runs(picked(self.active(), pick), abort=abort)
        self.add_run(configuration)

    @deed(pick=PICK, priority=PRIORITY, replicas=REPLICAS, command=st.sampled_from(["second", "first"]))
    def update(self, pick, priority, replicas, command):
        for name in picked(self.active(), pick):
            old = self.configurations[name]
            rolled = {"replicas": replicas, "commands": [command]} if old["type"] == "service" else {}
            self.apply(name, old | rolled | {"priority": priority})

    @deed(pick=PICK, priority=PRIORITY)
    def change_priority(self, pick, priority):
        for name in picked(self.active(), pick):
            assert self.ask("runs/set_priority", {"run_name": name, "priority": priority})

    # Hosts.

    @deed(pick=PICK, exit_status=st.sampled_from([1, 0]))
    def exit(self, pick, exit_status):
        workloads = [(host, key) for host in self.hosts for key in host.running]
        for host, key in picked(workloads, pick):
            host.end(key, "exited", exit_status)

    @deed(pick=PICK, action=st.sampled_from(["reboot", "repeat", "come_back"]))
    def let_a_host(self, pick, action):
        for host in picked(self.hosts, pick):
            getattr(host, action)()

    @deed(pick=PICK, sweeps=st.sampled_from([9, 3, 0]))
    def silence(self, pick, sweeps):
        """After three sweeps it is unreachable, and after nine it has lost its jobs."""
        for host in picked(self.hosts, pick):
            host.fall_silent()
        for _ in range(sweeps):
            self.follow_instances()
            self.moment += timedelta(seconds=18)

    @deed(pick=PICK, action=st.sampled_from(["drain", "uncordon", "cordon"]), of_all=st.booleans())
    def maintain(self, pick, action, of_all):
        fields = {"drain": {"reason": "Work", "requeue_all": of_all}, "cordon": {"reason": "Work"}}
        for host in picked(self.hosts, pick):
            assert self.ask(f"instances/{action}", {"ids": [str(host.row.id)], **fields.get(action, {})})

    @deed(pick=PICK, adds=st.booleans())
    def change_hosts(self, pick, adds):
        if adds:
            self.hosts.append(Host(self.estate, self.link))
        else:
            self.remove_host(pick)

    def remove_host(self, pick):
        for host in picked(self.hosts, pick):
            if self.ask("fleets/delete_instances", {"name": "rack", "instance_nums": [host.row.number]}):
                self.hosts.remove(host)

    # Time.

    @deed(seconds=st.sampled_from([16, 5, 130, 700]))
    def wait(self, seconds):
        self.moment += timedelta(seconds=seconds)

    @deed(
        loop=st.sampled_from(["schedule", "follow_runs"]),
        queries=st.integers(1, 8),
        rival=st.sampled_from(["stop", "exit", "drain", "remove", "nobody"]),
        meanwhile=LOOPS,
        pick=PICK,
        configuration=CONFIGURATION,
    )
    def freeze(self, loop, queries, rival, meanwhile, pick, configuration):
        """A pass stands still after some reads, and loses its lock. Others act, and then it goes on."""
        self.add_run(configuration)
        if loop == "follow_runs":
            self.let_run(["schedule", "sync"])
        depth, counter = len(connection.savepoint_ids), count(1)

        def interrupt(execute, sql, *rest):
            is_in_transaction = len(connection.savepoint_ids) > depth or sql.startswith(
                ("RELEASE", "ROLLBACK")
            )
            if not is_in_transaction and next(counter) == queries:
                self.overtake(rival, pick)
                self.let_run(meanwhile)
            return execute(sql, *rest)

        with connection.execute_wrapper(interrupt), suppress(Conflict):
            getattr(self, loop)()

    def overtake(self, rival, pick):
        if rival == "stop":
            self.stop_runs(self.active()[-1:], abort=bool(pick % 2))
        elif rival == "exit":
            self.end_workloads()
        elif rival == "drain":
            ids = [str(host.row.id) for host in picked(self.hosts, pick)]
            self.ask("instances/drain", {"ids": ids, "reason": "Work", "requeue_all": True})
        elif rival == "remove":
            self.remove_host(pick)

    @rule(what=st.one_of(DEEDS), then=LOOPS)
    def happen(self, what, then):
        name, arguments = what
        getattr(self, name)(**arguments)
        self.let_run(then)

    # The end.

    def teardown(self):
        with self.stack:
            if sys.exception() is None:
                self.mend()
                self.settle()
                self.check_outcome()

    def mend(self):
        """Only services are stopped. Tasks must get to their ends by themselves."""
        services = [name for name in self.active() if self.configurations[name]["type"] == "service"]
        self.stop_runs(services, abort=False)
        self.hosts += [Host(self.estate, self.link) for _ in range(2 - len(self.hosts))]
        for host in self.hosts:
            host.come_back()
        assert self.ask("instances/uncordon", {"ids": [str(host.row.id) for host in self.hosts]})

    def end_workloads(self):
        for host in self.hosts:
            for key in list(host.running):
                host.end(key, "exited", 0)

    def settle(self):
        for _ in range(10 + 4 * len(self.configurations)):
            if not self.active():
                break
            self.moment += timedelta(minutes=11)  # Longer than any pause before a retry.
            self.schedule()
            self.sync()
            self.end_workloads()
            self.let_run(["sync", "follow_runs"])

    def check_outcome(self):
        stuck = Job.objects.filter(run__finished_at=None, superseded=False)
        assert self.active() == [], list(
            stuck.values_list("name", "status", "waits_for", "allocation__desired")
        )
        assert not Allocation.objects.filter(released_at=None).exists()
        assert not Instance.objects.exclude(held_for=None).exists()
        assert (due_run_ids(self.moment + timedelta(days=1)), list(waiting_project_ids())) == ([], [])
        for name, status in Run.objects.values_list("name", "status"):
            configuration = self.configurations[name]
            if name in self.stopped:
                assert status == "terminated", name
            elif configuration["retry"] == PATIENT and not configuration.get("max_duration"):
                assert status == "done", name


def test_the_invariants_hold_in_any_order_and_every_run_finishes(api, project):
    phases = list(Phase) if DEPTH else [Phase.generate]  # Shrinking takes minutes.
    settings = fuzzed(4, stateful_step_count=20, phases=phases, report_multiple_bugs=False)
    run_state_machine_as_test(lambda: Loops(api, project), settings=settings)
