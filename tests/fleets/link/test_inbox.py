import threading
import time
import zlib
from uuid import uuid4

import pytest

from fleets.agent.protocol import MAX_CHUNK_BYTES
from fleets.link.inbox import Inbox
from fleets.link.reports import Output, Samples, Started
from fleets.link.session import Closed

LONG = 20


def output(size):
    return None, Output(id=uuid4(), offset=0, size=size, payload=zlib.compress(bytes(size)))


def collect_at_once(inbox, *news):
    for each in news:
        inbox.put(each)
    deadline = time.monotonic() + LONG
    assert inbox.collect(until=deadline) == list(news)
    assert time.monotonic() < deadline


@pytest.fixture
def busy_inbox():
    inbox = Inbox(routine_seconds=2 * LONG)
    collect_at_once(inbox, [uuid4()])
    return inbox


def test_a_line_after_a_quiet_spell_does_not_wait():
    collect_at_once(Inbox(routine_seconds=2 * LONG), output(10))


def test_a_trickle_waits_for_more_news(busy_inbox):
    trickle, later = [output(10), (None, Samples(samples=[]))], [uuid4()]
    for news in trickle:
        busy_inbox.put(news)
    threading.Timer(0.05, busy_inbox.put, [later]).start()
    assert busy_inbox.collect(until=time.monotonic() + LONG) == [*trickle, later]


URGENT = {
    "a change of intent": [uuid4()],
    "a start": (None, Started(id=uuid4())),
    "a lost connection": (None, Closed("why")),
    "a flood of output": output(MAX_CHUNK_BYTES),
}


@pytest.mark.parametrize("news", URGENT.values(), ids=URGENT.keys())
def test_urgent_news_ends_the_wait(busy_inbox, news):
    collect_at_once(busy_inbox, output(10), news, output(10))
