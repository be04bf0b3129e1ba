from types import SimpleNamespace
from uuid import uuid4

import pytest

from fleets.gateways.calls import call_keeper
from fleets.link.channel import HostError


class Echo:
    """In place of the channel to a keeper. It answers with the plan, until it is closed."""

    is_closed = False

    async def open(self):
        pass

    async def send(self, data):
        self._line = data

    async def receive(self):
        if self.is_closed:
            raise HostError("The connection was closed.")
        return self._line

    def close(self):
        self.is_closed = True


@pytest.fixture
def channels(monkeypatch):
    """Those that have been made."""

    def make(*_, **__):
        made.append(Echo())
        return made[-1]

    made = []
    monkeypatch.setattr("fleets.ssh.channel.SshChannel", make)
    return made


def test_a_channel_is_made_only_when_no_kept_one_answers(channels):
    instance = SimpleNamespace(id=uuid4(), route=None, host_keys={})

    def call(generation):
        return call_keeper(uuid4(), instance, {"generation": generation})["generation"], len(channels)

    assert [call(1), call(2)] == [(1, 1), (2, 1)]
    channels[0].close()
    assert [call(3), call(4)] == [(3, 2), (4, 2)]
