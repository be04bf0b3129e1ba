"""Attach with the unmodified client, in both versions."""

import socket
import sys
import urllib.request

import pytest

from tests.support.clients import version_for
from tests.support.ports import free_port
from tests.support.researchers import Researcher
from tests.support.waiting import wait_until


@pytest.fixture
def user(server):
    with Researcher(version_for(server)) as researcher:
        yield researcher.sign_in(server.url, server.api.token)


def status_of(server, name):
    return server.api.find(name)["status"]


def test_apply_streams_the_log_forwards_ports_and_ends_as_the_job_does(user):
    local, remote = free_port(), free_port()
    serve = f"{sys.executable} -m http.server -b 127.0.0.1 {remote} &"
    commands = ["echo hello > page", serve, "until [ -e release ]; do sleep 0.05; done", "echo bye; exit 3"]
    user.write({"name": "site", "commands": commands, "ports": [f"{local}:{remote}"]})

    client = user.start("sh", "-c", "dstack apply -y; echo status $?; read -r line")  # The terminal stays.

    client.expect(f"Serving HTTP .*:{local}/")
    with urllib.request.urlopen(f"http://127.0.0.1:{local}/page", timeout=30) as response:
        assert response.read() == b"hello\n"
    client.expect("GET /page")
    user.start("ssh", "site", "touch release")
    client.expect(r"(?s)bye.*Exited \(3\).*status 1")
    wait_until(lambda: not user.tunnels())


def test_a_job_that_ends_at_once_still_shows_its_output(user, server):
    user.write({"name": "blink", "commands": ["echo $((6 * 7)) in a blink"]})
    assert "42 in a blink" in user.cli("apply", "-y")

    user.write({"name": "blink", "commands": ["echo no [/$((6 * 7))] here; exit 2"]})
    output = user.cli("apply", "-y", status=1)
    assert "Exited (2)" in output
    assert "/42" in output


def test_a_dev_environment_is_left_taken_up_again_and_stopped(user, server):
    init = ["echo ready > state"]
    user.write({"type": "dev-environment", "name": "desk", "ide": "cursor", "init": init})
    client = user.start("dstack", "apply")
    client.expect(r"\[y/n\]")
    client.type("y\n")

    folder = client.expect(r"cursor://vscode-remote/ssh-remote\+desk(/\S+)")[1].decode()
    assert user.run("ssh", "desk", "pwd; cat state").splitlines()[-2:] == [folder, "ready"]

    again = user.start("dstack", "attach", "--logs", "desk")
    again.expect("ssh desk\r")
    again.type("\x03")
    again.expect("Detached")
    assert (again.wait(), status_of(server, "desk")) == (0, "running")

    client.type("\x03")
    client.expect("Stop the run")
    client.type("y\n")
    assert (client.wait(), status_of(server, "desk")) == (0, "terminated")


def test_a_local_port_that_is_taken_is_named(user):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        user.write({"commands": ["true"], "ports": [f"{port}:8000"]})

        user.start("dstack", "apply", "-y").expect(f"{port} is already in use")
