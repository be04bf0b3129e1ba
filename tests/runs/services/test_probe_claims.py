"""Probers' claims and results, with the test for the probers and their clock."""

from datetime import timedelta
from uuid import uuid4

import pytest
from django.utils import timezone

from dstackd.core import changes
from dstackd.core.nudges import Channel, Task
from fleets.models import Instance
from runs import tasks
from runs.probes.claims import LEASE, claim_due, next_due_at, renew, settle
from runs.probes.schedule import Finding, Verdict

PASSED = Finding(Verdict.PASSED)
FAILED = Finding(Verdict.FAILED, "GET / got status 500")
REFUSED = Finding(Verdict.REFUSED, "found nothing listening")
UNKNOWN = Finding(Verdict.UNKNOWN, "The job's host does not answer.")
TICK = timedelta(milliseconds=1)


class Probing:
    def __init__(self, web, *probes):
        self.web = web
        web.apply(probes=[{"type": "http", **fields} for fields in probes])
        web.start()
        self.now = next_due_at()

    def find(self, *findings):
        """Each when it is due. Return the seconds that followed each until the next try."""
        pauses = []
        for finding in findings:
            self.now = next_due_at()
            assert claim_due(self.now - TICK) == []
            [claim] = claim_due(self.now)
            settle(claim, finding, self.now)
            pauses.append((due_at := next_due_at()) and (due_at - self.now).total_seconds())
        return pauses

    def counts(self):
        return [(result["successes"], result["failures"]) for result in self.web.jobs().get().probe_results]


@pytest.fixture
def nudges_of(monkeypatch, django_capture_on_commit_callbacks):
    def count(act):
        sent = []
        monkeypatch.setattr(changes, "send_nudges", lambda nudges, calls: sent.extend(nudges))
        with django_capture_on_commit_callbacks(execute=True):
            act()
        return [task for task, _ in sent]

    return count


def test_a_claim_keeps_others_off_until_it_lapses_and_its_late_result_is_dropped(web):
    probing = Probing(web, {})
    [first] = claim_due(probing.now)
    assert renew(first, probing.now + LEASE / 2)
    assert claim_due(probing.now + LEASE) == []

    later = probing.now + LEASE * 2
    settle(first, FAILED, later)
    [second] = claim_due(later)
    settle(first, FAILED, later)
    assert (renew(first, later), probing.counts()) == (False, [(0, 0)])

    settle(second, PASSED, later)
    settle(second, PASSED, later)
    assert probing.counts() == [(1, 0)]


def test_a_replica_on_the_local_fleet_is_left_to_its_own_machine(web):
    now, machine_id = Probing(web).now, uuid4()
    Instance.objects.update(local_machine_id=machine_id)

    for other in (None, uuid4()):
        assert (next_due_at(other), claim_due(now, other)) == (None, [])
    assert (next_due_at(machine_id), len(claim_due(now, machine_id))) == (now, 1)


def test_each_probe_of_a_replica_keeps_its_own_time(web):
    probing = Probing(web, {"url": "/slow", "interval": 60}, {"url": "/quick", "interval": 2})
    slow, quick = claim_due(probing.now)
    settle(quick, PASSED, probing.now)

    assert probing.find(PASSED, PASSED) == [2, 2]
    settle(slow, FAILED, probing.now)
    assert probing.counts() == [(0, 1), (3, 0)]


def test_a_result_never_revives_the_probes_of_a_replica_that_is_stopped(web):
    probing = Probing(web, {})
    [claim] = claim_due(probing.now)
    web.api.stop(web.get())
    web.work()

    settle(claim, PASSED, probing.now)

    assert (renew(claim, probing.now), next_due_at(), probing.counts()) == (False, None, [(0, 0)])


def test_only_a_starting_replica_that_was_not_reached_is_tried_early(web):
    probing = Probing(web, {"ready_after": 2})

    *early, last = probing.find(*[REFUSED] * 45, UNKNOWN)
    assert early == sorted(early)
    assert (early[0] < 1, early[-1], last) == (True, 2, 2)
    assert probing.find(FAILED, PASSED, PASSED) == [15, 15, 15]

    web.work()
    assert web.state() == {0: (0, "in")}
    assert probing.find(REFUSED, UNKNOWN) == [15, 15]


@pytest.mark.parametrize(
    ("probes", "findings"),
    [([], [REFUSED]), ([{"until_ready": True, "ready_after": 2}], [PASSED, FAILED, PASSED])],
    ids=["the port check", "until_ready"],
)
def test_some_probes_end_once_they_have_passed(web, probes, findings):
    probing = Probing(web, *probes)
    assert None not in probing.find(*findings)
    web.work()
    assert web.state() == {0: (0, "running")}

    probing.find(PASSED)
    web.work()

    assert (web.state(), next_due_at()) == ({0: (0, "in")}, None)


def test_an_outage_counts_neither_way_and_is_told_once(web):
    probing = Probing(web, {})
    probing.find(PASSED, *[UNKNOWN] * 2)
    assert probing.counts() == [(1, 0)]

    probing.find(FAILED, *[UNKNOWN] * 5)
    assert probing.counts() == [(0, 1)]
    told = [event for event in web.api.events() if "cannot be probed" in event]
    assert told == ["Replica cannot be probed for now. The job's host does not answer."]


def test_the_run_is_nudged_only_when_it_has_something_to_do(web, nudges_of):
    probing = Probing(web, {"ready_after": 2})

    assert nudges_of(lambda: probing.find(FAILED, FAILED, FAILED, PASSED)) == []
    assert nudges_of(lambda: probing.find(PASSED)) == [Task.PROCESS_RUN]
    web.work()
    assert nudges_of(lambda: probing.find(FAILED, FAILED, PASSED, FAILED, REFUSED)) == []
    assert nudges_of(lambda: probing.find(FAILED)) == [Task.PROCESS_RUN]
    assert web.api.events().count("Replica's probe GET / got status 500") == 2


def test_the_sweep_wakes_the_probers_for_a_probe_that_nobody_has_claimed(web, monkeypatch):
    woken = []
    monkeypatch.setattr(tasks, "send_nudges", lambda _, calls: woken.extend(calls[Channel.PROBES]))
    Probing(web, {})
    web.jobs().update(probe_due_at=timezone.now())
    tasks.process_runs.run()
    claim_due(timezone.now() + LEASE)
    tasks.process_runs.run()
    assert woken == [web.jobs().get().id]
