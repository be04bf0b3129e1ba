import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from backends.errors import Fatal, NotAllowed, Unsure
from tests.backends.nebius.support import launched, listings, make_backend, order_for

_EXITS_DURING_A_CALL = """
import json, sys, threading
from django.conf import settings
settings.configure(NEBIUS_ENDPOINT=sys.argv[1])
from backends.nebius.api import Api
from backends.nebius.config import ServiceAccountCreds
api = Api(ServiceAccountCreds(**json.loads(sys.stdin.readline())))
threading.Thread(target=lambda: api.every("Instance", parent_id="project-e00"), daemon=True).start()
sys.stdin.read()
"""


def test_threads_share_one_token_which_is_renewed_when_old_or_refused(cloud):
    small = listings(make_backend(cloud), cloud.catalogue())[cloud.SMALL, False]
    backend = make_backend(cloud)
    with ThreadPoolExecutor(6) as threads:
        tickets = list(threads.map(lambda _: launched(backend, small), range(6)))
    assert (len(cloud.machines()), len(cloud.identity.tokens)) == (6, 2)
    assert len(backend.inventory().resources) == 6

    cloud.identity.tokens.clear()
    with pytest.raises(NotAllowed):
        backend.find(tickets[0])
    cloud.identity.lifetime = 0
    backend.find(tickets[0])
    used = len(cloud.identity.tokens)
    backend.find(tickets[0])
    assert len(cloud.identity.tokens) > used


def test_a_call_or_sign_in_that_hangs_ends_and_is_not_repeated(cloud, backend, monkeypatch):
    ticket = backend.prepare(order_for(listings(backend, cloud.catalogue())[cloud.SMALL, False]))
    monkeypatch.setattr("backends.nebius.sdk.CALL_TIMEOUT", timedelta(seconds=0.1))
    released = threading.Event()
    try:
        for action, caller in (("launch", backend), ("other", make_backend(cloud))):
            cloud.hook("before", action, released.wait)
            with pytest.raises(Unsure):
                caller.launch(ticket)
        assert cloud.count("launch") == 0
    finally:
        released.set()


def test_a_host_that_refuses_the_connection_got_no_call(cloud, settings):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        settings.NEBIUS_ENDPOINT = f"http://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(Fatal, match="cannot be reached"):
            make_backend(cloud).check()


def test_another_process_needs_no_ambient_credentials_and_exits_during_a_call(cloud, tmp_path):
    called, released = threading.Event(), threading.Event()
    cloud.hook("before", "list", lambda: (called.set(), released.wait()))
    environment = os.environ | {"HOME": str(tmp_path), "NEBIUS_IAM_TOKEN": "ambient"}
    command = [sys.executable, "-c", _EXITS_DURING_A_CALL, cloud.url]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=environment, text=True, **pipes) as process:
        try:
            print(json.dumps(cloud.config["creds"]), file=process.stdin, flush=True)
            assert called.wait(120)
            # Sooner than the call's own time-out would end it.
            assert (process.communicate(timeout=15)[1], process.returncode) == ("", 0)
        finally:
            released.set()
            process.kill()
    assert (len(cloud.identity.tokens), list(tmp_path.glob(".nebius"))) == (1, [])
