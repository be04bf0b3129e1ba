import socket

import pytest


@pytest.fixture
def on_redis(settings, redis):
    """Locks and flags live in a real Redis, which the test may stop."""
    settings.REDIS_URL = f"{redis.url}?socket_timeout=60"  # A stall of the machine is no outage.
    return redis


@pytest.fixture
def timeouts(on_redis, settings, monkeypatch):
    """Brings back the server's own patience with Redis, and lists the seconds of each wait that ran out."""
    settings.REDIS_URL, receive, seconds = on_redis.url, socket.socket.recv, []

    def receive_and_note(self, *arguments):
        try:
            return receive(self, *arguments)
        except TimeoutError:
            seconds.append(self.gettimeout())
            raise

    monkeypatch.setattr(socket.socket, "recv", receive_and_note)
    return seconds
