import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from backends.errors import Fatal, Throttled, Unsure
from backends.pacing import RateLimit
from tests.backends.gcp.support import launched, order
from tests.backends.support import make_backend
from tests.standins.clouds.base import Request, Response


def test_the_sdk_is_not_imported_before_the_first_call():
    script = "import sys, backends.gcp.backend; sys.exit(any(it.startswith('google.') for it in sys.modules))"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, timeout=120)


def test_a_call_that_was_never_sent_is_not_unsure(cloud, backend, settings):
    ticket = backend.prepare(order())
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings.GCP_ENDPOINT = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(Fatal, match="cannot be reached"):
            make_backend(cloud).launch(ticket)


def test_a_call_that_hangs_times_out(cloud, backend, monkeypatch):
    ticket, released = backend.prepare(order()), threading.Event()
    monkeypatch.setattr("backends.gcp.sdk.CALL_TIMEOUT", timedelta(seconds=0.2))
    cloud.hook("after", "launch", lambda: released.wait(30))
    with pytest.raises(Unsure, match="did not answer"):
        backend.launch(ticket)
    released.set()


def test_a_read_is_not_repeated(cloud, backend):
    ticket = launched(backend)
    cloud.fail("find", "server_error")
    with pytest.raises(Unsure):
        backend.find(ticket)


@pytest.mark.parametrize(("status", "error"), [(200, Unsure), (404, Fatal), (429, Throttled), (502, Unsure)])
def test_a_proxys_page_is_never_taken_for_an_answer(cloud, backend, status, error):
    ticket = launched(backend)
    cloud.serve = lambda _: Response(status, b"<html>Oops</html>")
    with pytest.raises(error):
        backend.find(ticket)


def test_launches_beyond_the_rate_limit_queue_and_keep_their_places(cloud, backend, monkeypatch):
    first, second, third = (backend.prepare(order()) for _ in range(3))
    monkeypatch.setattr("backends.gcp.api.ORDINARY", RateLimit(burst=1, per_second=1 / 1000))
    backend.launch(first)
    turns = []
    for ticket in (second, third, second):
        with pytest.raises(Throttled) as waiting:
            make_backend(cloud).launch(ticket)
        turns.append(round(waiting.value.retry_after / timedelta(seconds=1000)))
    assert (turns, cloud.count("launch")) == ([1, 2, 1], 1)


def test_launches_side_by_side_share_their_look_ups(cloud, backend):
    launched(make_backend(cloud))  # The firewall rules exist from here on.
    before = cloud.count("other")
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda _: launched(backend), range(40)))
    assert len(cloud.machines()) == 41
    assert cloud.count("other") - before == len(["image", "subnets", "ssh rule", "peers rule"])


def test_a_failed_look_up_is_not_kept(cloud, backend):
    cloud.fail("other", "server_error")
    with pytest.raises(Unsure):
        backend.prepare(order())
    launched(backend)
    assert len(cloud.machines()) == 1


def test_the_stand_in_rejects_what_the_discovery_document_forbids(cloud, backend):
    seen, serve = [], cloud.serve
    ticket = backend.prepare(order())
    cloud.serve = lambda request: seen.append(request) or serve(request)
    backend.launch(ticket)
    (good,) = seen
    spoilt = {
        "no such field": (good.path, good.body.replace(b'"labels"', b'"lables"')),
        "not among its values": (good.path, good.body.replace(b"MIGRATE", b"WANDER")),
        "must match": (good.path, good.body.replace(b'"pool-0', b'"Pool-0')),
        "of type boolean": (good.path, good.body.replace(b"true", b'"yes"')),
        "no such parameter": (good.path.replace("requestId", "requestID"), good.body),
        "no method": (good.path.replace("instances", "machines"), good.body),
    }
    for words, (path, body) in spoilt.items():
        assert words in serve(Request("POST", path, good.headers, body)).body.decode()
