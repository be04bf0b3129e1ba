"""The ping rule and the limit on handshakes, on a clock that only the test moves."""

from datetime import timedelta
from types import SimpleNamespace
from uuid import uuid4

import pytest

from fleets.link import peer as peer_module
from fleets.link.peer import HANDSHAKE_SECONDS, MAX_HANDSHAKES, SET_UP_SECONDS, Peer, next_to_dial

PATIENCE = 20


class Line:
    """Stands in for the session with a host that says only what the test has it say."""

    def __init__(self, now):
        self.heard_at, self.sent = now, []

    def send(self, message):
        self.sent.append(message["type"])

    def explain(self, cause):
        return cause

    def close(self):
        pass


@pytest.fixture
def clock(monkeypatch, settings):
    settings.HOST_TIMEOUT = timedelta(seconds=6 * PATIENCE)
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(peer_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def dialled(clock):
    peer = Peer(uuid4(), epoch=1)
    peer.begin(Line(clock.now))
    return peer


@pytest.fixture
def greeted(dialled):
    dialled.has_greeted = True
    return dialled


def seconds_until_given_up(peer, clock, *, most=200):
    for seconds in range(1, most):
        clock.now += 1
        if peer.check_pulse():
            return seconds
    return None


def test_a_quiet_host_is_pinged_once_and_then_given_up(greeted, clock):
    assert PATIENCE < seconds_until_given_up(greeted, clock) <= PATIENCE + 2
    assert greeted.session.sent == ["ping"]


def test_a_host_that_talks_is_not_pinged(greeted, clock):
    for _ in range(10):
        greeted.session.heard_at = clock.now
        assert seconds_until_given_up(greeted, clock, most=PATIENCE // 4) is None
    assert greeted.session.sent == []


def test_each_answer_earns_another_ping(greeted, clock):
    for _ in range(3):
        assert seconds_until_given_up(greeted, clock, most=PATIENCE) is None
        greeted.session.heard_at = clock.now
    assert greeted.session.sent == ["ping"] * 3


def test_a_link_that_is_late_asks_before_it_blames_the_host(greeted, clock):
    clock.now += 10 * PATIENCE
    assert (greeted.check_pulse(), greeted.session.sent) == (None, ["ping"])
    assert PATIENCE / 2 < seconds_until_given_up(greeted, clock) <= PATIENCE


def test_an_unanswered_ping_does_not_count_against_the_next_session(greeted, clock):
    seconds_until_given_up(greeted, clock)
    greeted.hang_up()
    greeted.begin(Line(clock.now))
    greeted.has_greeted = True
    assert seconds_until_given_up(greeted, clock) > PATIENCE


def test_a_host_that_never_greets_is_given_up_without_a_ping(dialled, clock):
    assert (seconds_until_given_up(dialled, clock), dialled.session.sent) == (SET_UP_SECONDS + 1, [])


def test_a_handshake_lasts_until_the_agent_has_obeyed_a_sync(dialled, clock):
    assert dialled.is_in_handshake(clock.now)
    dialled.has_greeted, dialled.hello = True, object()
    assert dialled.is_in_handshake(clock.now)
    dialled.hello = None
    assert not dialled.is_in_handshake(clock.now)


def test_a_failed_handshake_gives_its_turn_back(dialled, clock):
    dialled.hang_up()
    assert not dialled.is_in_handshake(clock.now)


def test_a_host_that_hangs_gives_its_turn_back_and_keeps_its_session(dialled, clock):
    clock.now += HANDSHAKE_SECONDS
    assert (dialled.is_in_handshake(clock.now), dialled.check_pulse()) == (False, None)


def test_only_so_many_are_dialled_at_once_and_those_that_have_failed_come_last(dialled, clock):
    failed, pausing = (Peer(uuid4(), epoch=1, connect_at=clock.now + delay) for delay in (-1, 1))
    new = [Peer(uuid4(), epoch=1) for _ in range(MAX_HANDSHAKES)]
    assert next_to_dial([failed, dialled, *new], now=clock.now) == new[:-1]
    assert next_to_dial([pausing, failed, dialled, new[0]], now=clock.now) == [new[0], failed]
