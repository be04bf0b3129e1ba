import json
from datetime import timedelta

import pytest

from backends.errors import OutOfTurn, Throttled, Unsure
from backends.pacing import RateLimit
from backends.protocol import Loss
from tests.backends.runpod.support import BIG, launched
from tests.standins.clouds.base import Response


def test_looks_are_paced_so_that_a_machine_can_still_be_ended(cloud, backend, monkeypatch):
    monkeypatch.setattr("backends.runpod.api.LOOKS", RateLimit(burst=1, per_second=1 / 1000))
    ticket = launched(backend, BIG, size=2)
    backend.find(ticket)
    assert len(backend.find_members(ticket)) == 2
    with pytest.raises(OutOfTurn):
        backend.find(ticket)
    cloud.fail("terminate", "throttled")
    with pytest.raises(Throttled) as raised:
        backend.terminate(ticket)
    assert raised.value.retry_after == timedelta(seconds=1)
    backend.terminate(ticket)
    assert cloud.machines() == []


def test_a_log_is_read_although_its_stream_stays_open(cloud, backend, monkeypatch):
    monkeypatch.setattr("backends.runpod.api.LISTENING_SECONDS", 0.5)
    ticket = launched(backend)
    event = json.dumps({"source": "container", "line": "dstackd: The image has no sshd."})
    events = f': hello\r\ndata: [\r\n\r\ndata: {event}\r\n\r\ndata: {{"sou'.encode()
    first_chunk = b"%x\r\n%s\r\n" % (len(events), events)
    cloud.stream_logs = lambda *_: Response(200, first_chunk, {"Transfer-Encoding": "chunked"})
    assert backend.find(ticket).loss is Loss.BAD_IMAGE


def test_an_answer_that_is_not_runpods_never_reads_as_no_machines(cloud, backend):
    ticket = launched(backend)
    cloud.list_pods = lambda _: Response(200, b"<html>Sign in to the proxy</html>")
    with pytest.raises(Unsure, match="Sign in to the proxy"):
        backend.terminate(ticket)
