"""The agent's client of an engine that dies in the middle of an answer."""

import socketserver
import threading

import pytest

from fleets.agent.docker.engine import Engine, EngineAway

HEAD = b"HTTP/1.0 200 OK\r\n\r\n"
VERSION = HEAD + b'{"ApiVersion": "1.41", "MinAPIVersion": "1.12"}'
ANSWERS = {"nothing": b"", "half a head": HEAD[:9], "no body": HEAD, "half a body": HEAD + b'{"State"'}


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_an_answer_that_is_cut_short_counts_as_none(answer, tmp_path_factory, monkeypatch):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.sendall(VERSION if b"/version" in self.request.recv(4096) else answer)

    path = tmp_path_factory.mktemp("engine") / "docker.sock"
    monkeypatch.setenv("DOCKER_HOST", f"unix://{path}")
    with socketserver.UnixStreamServer(str(path), Handler) as server:
        threading.Thread(target=lambda: [server.handle_request() for _ in range(2)], daemon=True).start()
        with pytest.raises(EngineAway):
            Engine().call("GET", "/containers/job/json")
