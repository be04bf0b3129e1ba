"""One suite for Redis and its in-process twin."""

import threading
from datetime import timedelta
from queue import SimpleQueue
from uuid import uuid4

import pytest

from backends.errors import Throttled
from backends.pacing import RateLimit
from dstackd.core import locks
from dstackd.core.coordination import Unavailable, coordinator
from dstackd.core.locks import exclusively
from tests.core.racing import at_once
from tests.support.waiting import freeze, wait_until

LONG, SHORT = timedelta(hours=1), timedelta(milliseconds=100)


@pytest.fixture(params=["in process", "on Redis"])
def shared(request):
    if request.param == "on Redis":
        request.getfixturevalue("on_redis")
    return coordinator()


@pytest.fixture
def names():
    """The twin lasts as long as the process, so each test has names of its own."""
    return [uuid4().hex for _ in range(3)]


@pytest.fixture
def subject():
    return ("run", uuid4())


def let_pass(shared, duration):
    """Wait by the coordinator's own clock."""
    flag = [uuid4().hex]
    shared.raise_flags(flag, duration)
    wait_until(lambda: shared.raise_flags(flag, duration)[0])


def is_free(*subjects):
    ran = []
    exclusively(subjects, lambda: ran.append(True))
    return bool(ran)


def test_a_lockset_is_taken_whole_or_not_at_all(shared, names):
    a, b, c = names
    assert shared.acquire([b], "first", LONG)
    assert not shared.acquire([a, b, c], "second", LONG)
    assert shared.acquire([a, c], "third", LONG)
    assert not shared.acquire([c], "fourth", LONG)


def test_only_the_owner_renews_or_releases(shared, names):
    shared.acquire(names, "owner", LONG)
    assert not shared.renew(names, "other", LONG)
    shared.release(names, "other")
    assert shared.renew(names, "owner", LONG)
    shared.release(names, "owner")
    assert shared.acquire(names, "other", LONG)


def test_a_lock_expires_though_others_keep_asking_and_its_owner_cannot_get_it_back(shared, names):
    shared.acquire(names, "frozen", SHORT)
    wait_until(lambda: shared.acquire(names[:1], "next", LONG))
    assert not shared.renew(names, "frozen", LONG)
    shared.release(names, "frozen")
    assert shared.renew(names[:1], "next", LONG)


def test_renewing_moves_the_expiry(shared, names):
    def take_and_renew():
        """After a stall between the two, nothing is left to renew."""
        shared.release(names, "owner")
        return shared.acquire(names, "owner", 3 * SHORT) and shared.renew(names, "owner", LONG)

    wait_until(take_and_renew)
    let_pass(shared, 3 * SHORT)
    assert not shared.acquire(names[-1:], "other", LONG)


def test_release_tells_of_a_contender_once(shared, names):
    shared.acquire(names, "owner", LONG)
    shared.acquire(names[-1:], "contender", LONG)
    assert shared.release(names, "owner")
    shared.acquire(names, "owner", LONG)
    assert not shared.release(names, "owner")


def test_a_flag_stays_up_until_it_is_lowered(shared, names):
    a, b, _ = names
    assert shared.raise_flags([a], LONG) == [True]
    assert shared.raise_flags([a, b, b], LONG) == [False, True, False]
    shared.lower_flag(a)
    assert shared.raise_flags([a, b], LONG) == [True, False]


def test_raising_a_flag_again_does_not_put_off_its_expiry(shared, names):
    shared.raise_flags(names, SHORT)
    wait_until(lambda: any(shared.raise_flags(names, LONG)))


def test_a_message_reaches_those_who_subscribe_to_its_channel_now(shared, names, monkeypatch):
    monkeypatch.setattr("dstackd.core.coordination.on_redis.TIMEOUT_SECONDS", 60)  # For a subscription.
    channel, other, _ = names
    staying, leaving = SimpleQueue(), SimpleQueue()
    shared.publish(channel, "too early")
    end, leave = shared.subscribe(channel, staying.put), shared.subscribe(channel, leaving.put)
    shared.publish(other, "elsewhere")
    shared.publish(channel, "one")
    assert staying.get(timeout=60) == leaving.get(timeout=60) == "one"
    leave()
    shared.publish(channel, "two")
    assert staying.get(timeout=60) == "two"
    assert leaving.empty()
    end()


def test_the_lock_of_work_is_renewed_again_and_again_before_it_expires(shared, subject, monkeypatch):
    """The lock itself lasts long, or a stall would let it expire."""
    acquire, renew, renewals, others_got_in = shared.acquire, shared.renew, [], []
    monkeypatch.setattr(shared, "acquire", lambda keys, owner, _: acquire(keys, owner, LONG))
    monkeypatch.setattr(
        shared, "renew", lambda keys, owner, ttl: renewals.append((ttl, renew(keys, owner, LONG)))
    )

    def work():
        if not others_got_in:
            wait_until(lambda: len(renewals) >= 3)
            others_got_in.append(is_free(subject))

    exclusively([subject], work, ttl=5 * SHORT)

    assert (renewals[:3], others_got_in) == ([(5 * SHORT, True)] * 3, [False])
    assert locks._renewer._pause < (5 * SHORT).total_seconds() / 2


@pytest.mark.parametrize(("contenders", "expected"), [(0, 1), (1, 2), (5, 2)])
def test_the_holder_goes_round_once_more_for_all_who_came_meanwhile(shared, subject, contenders, expected):
    rounds = []

    def work():
        rounds.append(True)
        if len(rounds) == 1:
            assert not any(is_free(subject) for _ in range(contenders))

    exclusively([subject, ("fleet", uuid4())], work, ttl=LONG)
    assert len(rounds) == expected


def test_work_that_raises_frees_its_lock(shared, subject):
    with pytest.raises(ZeroDivisionError):
        exclusively([subject], lambda: 1 / 0)
    assert is_free(subject)


def test_many_threads_never_overlap_and_leave_nothing_undone(shared, subject):
    inside, pending, overlaps = threading.Lock(), [], []

    def work():
        if not inside.acquire(blocking=False):
            overlaps.append(True)
            return
        pending.clear()
        let_pass(shared, timedelta(milliseconds=1))
        inside.release()

    def ask_often():
        for _ in range(25):
            pending.append(True)
            exclusively([subject], work, ttl=LONG)

    at_once([ask_often] * 12)
    assert (overlaps, pending) == ([], [])


def test_a_subscription_outlives_a_restart_of_redis(on_redis):
    heard = []
    end = coordinator().subscribe("channel", heard.append)
    on_redis.stop()
    on_redis.start()
    wait_until(lambda: coordinator().publish("channel", "again") or heard)
    end()


def test_a_flush_frees_locks_and_the_old_holder_leaves_the_new_one_alone(on_redis):
    def work():
        on_redis.flush()
        assert coordinator().acquire(["run:1"], "next", LONG)

    exclusively([("run", 1)], work)
    assert coordinator().renew(["run:1"], "next", LONG)


def test_every_call_says_that_redis_is_down_and_works_once_it_is_back(on_redis):
    shared = coordinator()
    calls = [
        shared.ping,
        lambda: shared.acquire(["a"], "owner", LONG),
        lambda: shared.renew(["a"], "owner", LONG),
        lambda: shared.release(["a"], "owner"),
        lambda: shared.raise_flags(["a"], LONG),
        lambda: shared.lower_flag("a"),
        lambda: shared.publish("a", "message"),
    ]
    shared.ping()
    on_redis.stop()
    for call in calls:
        with pytest.raises(Unavailable):
            call()
    on_redis.start()
    for call in calls:
        call()


def test_work_is_left_for_a_sweep_while_redis_is_frozen(on_redis, subject, timeouts):
    freeze(on_redis.process.pid)
    assert not is_free(subject)
    assert 0 < sum(timeouts) < 4


def test_losing_redis_during_work_is_no_error(on_redis, subject):
    exclusively([subject], on_redis.stop)


def test_losing_redis_does_not_hide_the_error_of_the_work(on_redis, subject):
    with pytest.raises(ZeroDivisionError):
        exclusively([subject], lambda: on_redis.stop() or 1 / 0)


def test_a_bucket_gives_its_burst_at_once_and_then_turns_at_its_rate(shared, names):
    def book(holder="", key=names[0]):
        return round(shared.book_turn(key, holder, every=100, burst=2, within=1), -2)

    assert [book() for _ in range(4)] == [0, 0, 100, 100]  # Without a holder, a distant turn is not kept.
    assert [book(holder) for holder in ("a", "b", "a", "c", "b")] == [100, 200, 100, 300, 200]
    assert book(key=names[1]) == 0


def test_a_call_whose_turn_is_far_off_is_told_when_to_return(shared, names):
    limit = RateLimit(burst=1, per_second=0.01)
    limit.wait_for_turn(names[0])
    with pytest.raises(Throttled) as refusal:
        limit.wait_for_turn(names[0], holder=uuid4())
    assert round(refusal.value.retry_after.total_seconds(), -2) == 100
