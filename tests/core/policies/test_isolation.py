import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from dstackd.core.policies import isolation
from dstackd.core.policies.interface import PolicyFailure, Proposal
from dstackd.core.policies.isolation import call_policy
from tests.support.waiting import wait_until

PROPOSAL = Proposal("run", "ann", "main", {})
BRIEF, AMPLE = timedelta(seconds=0.05), timedelta(minutes=5)


def policy_threads():
    return [thread for thread in threading.enumerate() if thread.name == "policy"]


@pytest.fixture
def released():
    yield (event := threading.Event())
    event.set()
    wait_until(lambda: not policy_threads())


def test_calls_that_hang_fail_alone_until_too_many_are_stuck(settings, monkeypatch, released):
    def hang(times):
        settings.PLUGIN_TIME_LIMIT = BRIEF
        for _ in range(times):
            with pytest.raises(PolicyFailure, match=r"did not answer within 0\.05 s"):
                call_policy(lambda _: released.wait(), PROPOSAL)
        settings.PLUGIN_TIME_LIMIT = AMPLE

    hang(settings.WEB_THREADS)
    assert call_policy(lambda _: "fine", PROPOSAL) == "fine"
    monkeypatch.setattr(isolation, "MAX_STUCK_THREADS", 1)
    with pytest.raises(PolicyFailure, match="needs a restart"):
        call_policy(lambda _: "fine", PROPOSAL)


def test_an_endless_loop_is_ended(settings, released):
    def spin(_):
        while not released.is_set():
            pass

    settings.PLUGIN_TIME_LIMIT = BRIEF
    with pytest.raises(PolicyFailure, match="did not answer"):
        call_policy(spin, PROPOSAL)
    wait_until(lambda: not policy_threads())


def test_at_most_half_of_the_webs_threads_wait_for_policies(settings, monkeypatch, released):
    settings.PLUGIN_TIME_LIMIT, settings.WEB_THREADS = AMPLE, 4
    monkeypatch.setattr(isolation, "PATIENCE_SECONDS", 0.05)
    with ThreadPoolExecutor(2) as pool:
        try:
            waiting = [pool.submit(call_policy, lambda _: released.wait(), PROPOSAL) for _ in range(2)]
            wait_until(lambda: len(policy_threads()) == 2)
            with pytest.raises(PolicyFailure, match="too many calls"):
                call_policy(lambda _: None, PROPOSAL)
        finally:
            released.set()
    assert [call.result() for call in waiting] == [True, True]


def test_a_burst_of_sound_calls_waits_its_turn(settings, monkeypatch, released):
    settings.PLUGIN_TIME_LIMIT, settings.WEB_THREADS = AMPLE, 2
    monkeypatch.setattr(isolation, "PATIENCE_SECONDS", 60)
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda _: call_policy(lambda _: released.wait(0.005), PROPOSAL), range(16))
        assert list(answers) == [False] * 16
