import json
from base64 import b64encode
from datetime import timedelta

import pytest

from backends.errors import Fatal, OutOfTurn, OverQuota, Throttled, Unsure
from backends.pacing import RateLimit
from backends.protocol import Loss
from backends.runpod.api import LAST_LOOKS
from tests.backends.runpod.support import BIG, launched, listings, order
from tests.backends.support import make_backend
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


def test_the_last_calls_of_an_hour_are_kept_for_ending_pods(cloud, backend):
    ticket, wanted = launched(backend), order(backend)
    cloud.calls_left = 2530  # 720 are kept, and 1,800 are for the half hour to come.
    listings(backend)

    cloud.calls_left = 2480
    with pytest.raises(OutOfTurn, match="few API calls") as raised:
        listings(backend)
    assert raised.value.retry_after.total_seconds() == pytest.approx(40, abs=15)
    with pytest.raises(OutOfTurn):
        backend.find(ticket)
    backend.prepare(wanted)

    cloud.calls_left = 700
    backend.inventory()
    for _ in range(LAST_LOOKS.burst):
        backend.find(ticket)
    with pytest.raises(OutOfTurn):
        backend.find(ticket)
    backend.terminate(ticket)
    assert cloud.machines() == []
    with pytest.raises(OverQuota, match="few API calls"):
        backend.prepare(wanted)


def test_a_log_is_read_although_its_stream_stays_open(cloud, backend, monkeypatch):
    monkeypatch.setattr("backends.runpod.api.LISTENING_SECONDS", 6)  # Longer than a stall.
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


def test_an_endless_answer_is_not_read_to_its_end(cloud, backend, monkeypatch):
    ticket = launched(backend)
    monkeypatch.setattr("backends.http.MAX_ANSWER_BYTES", 10)
    with pytest.raises(Unsure, match="an answer of over 10 bytes"):
        backend.find(ticket)
    monkeypatch.setattr("backends.http.MAX_ANSWER_BYTES", 10**6)
    assert backend.find(ticket) is not None


def test_a_proxy_gets_its_login_and_an_answer_lost_behind_it_is_no_refusal(
    cloud, backend, settings, monkeypatch
):
    def behind(proxy):
        monkeypatch.setattr("backends.http.getproxies", lambda: {"http": proxy, "https": proxy})
        return make_backend(cloud)

    ticket, logins = backend.prepare(order(backend)), []
    cloud.answer = lambda request: logins.append(request.headers["proxy-authorization"])
    address = cloud.url.removeprefix("http://")  # The stand-in is its own proxy.
    monkeypatch.setattr("backends.http.proxy_bypass", lambda _: False)

    with pytest.raises(Unsure, match="gave no answer"):
        behind(f"me:s3cret%40@{address}").launch(ticket)
    assert logins == [f"Basic {b64encode(b'me:s3cret@').decode()}"]

    settings.RUNPOD_ENDPOINT = f"https://{address}/v2"
    for proxy, cause in [(address, "does not lead to Runpod"), (f"socks5://me:s3cret@{address}", "PROXY")]:
        with pytest.raises(Fatal, match=cause) as raised:
            behind(proxy).launch(ticket)
        assert "s3cret" not in str(raised.value)
