"""What only visits to a container have to cope with. The rest is tested with the process runtime's."""

import random
import shutil
import socket
from contextlib import ExitStack

import pytest

from tests.fleets.agent.driver import FOREVER
from tests.fleets.agent.visiting import TERMINAL, Job, job_workload
from tests.fleets.agent.visitor import Refused
from tests.support.services import free_port
from tests.support.waiting import wait_until

DATA = random.Random(0).randbytes(2_000_000)
# Only on its own loopback address. It says all that it has to say before it listens.
EARLY_CLOSER = """
import socket, sys
listener = socket.create_server((sys.argv[1], 8888), family=socket.getaddrinfo(sys.argv[1], 0)[0][0])
print("ready", flush=True)
connection = listener.accept()[0]
connection.sendall(bytes(1_000_000))
connection.shutdown(socket.SHUT_WR)
print(len(connection.makefile("rb").read()))
"""
# Ends with every buffer on the way full.
FLOODER = """
import os, select
os.set_blocking(1, False)
count = 0
while select.select([], [1], [], 0.3)[1]:
    count += os.write(1, bytes(4096))
open("/tmp/count", "w").write(str(count))
"""


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda docker, **fields: stack.enter_context(
            Job(docker.link, job_workload(in_container=True, **fields))
        )


def await_execs(docker, job):
    wait_until(lambda: not docker.engine.inspect(job.id)["ExecIDs"], what="its execs to end")


def test_a_visitor_is_the_jobs_user(docker, start):
    job = start(docker, user="1234:5678")
    assert job.output("id -u; id -g") == "1234\n5678\n"
    session = job.shell("echo $$; sleep 600")
    pid = session.expect(b"\n")
    session.close()
    job.await_death(pid)
    with pytest.raises(Refused, match="must be valid UTF-8"):
        job.enter(["echo", "\udcff"])


def test_a_working_folder_that_is_gone_is_named(docker, start):
    job = start(docker, working_dir="/tmp/gone")
    job.output("rmdir /tmp/gone")
    with pytest.raises(Refused, match=r"Cannot enter the job's container: .*/tmp/gone"):
        job.enter(["true"], TERMINAL)


def test_a_slow_visitor_gets_the_last_output_of_a_program_that_has_ended(stand_in, start):
    job = start(stand_in, image="test/python3")
    session = job.enter(["python3", "-c", FLOODER])
    await_execs(stand_in, job)
    assert len(session.finish()[1]) == int(job.output("cat /tmp/count"))


def test_on_the_hosts_network_a_port_is_the_hosts(docker, start):
    job = start(docker, network="host")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        forward = job.connect(listener.getsockname()[1])
        with listener.accept()[0] as connection:
            connection.sendall(b"hello")
    assert forward.read_all() == b"hello"
    assert job.output("echo in") == "in\n"


def test_on_a_bridge_the_hosts_ports_are_out_of_reach(docker, start):
    job = start(docker)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(Refused, match="Nothing listens"):
        job.connect(listener.getsockname()[1])


@pytest.mark.parametrize("tool", ["python3", "perl", "socat", "bash"])
def test_a_port_is_relayed_by_what_the_image_has(stand_in, start, tool):
    if not shutil.which(tool, path="/usr/bin"):
        pytest.skip(f"the image borrows /usr/bin/{tool}")
    job = start(stand_in, image=f"test/{tool}")

    closing = job.connect(job.serve_once(f"head -c {len(DATA)}"))
    assert closing.exchange(DATA, half_close=False) == DATA
    closing.close()
    if tool != "bash":
        assert job.connect(job.serve_once("cat; echo end")).exchange(DATA) == DATA + b"end\n"
    endless = job.connect(job.serve_once("yes"))
    assert endless.socket.recv(1) == b"y"
    endless.close()

    await_execs(stand_in, job)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_an_undeclared_port_of_localhost_can_close_its_half_first(stand_in, start, address):
    job = start(stand_in, image="test/python3")
    server = job.enter(["python3", "-c", EARLY_CLOSER, address])
    server.expect(b"ready\n")
    forward = job.connect(8888)
    assert forward.read_all() == bytes(1_000_000)
    forward.exchange(DATA)
    assert int(server.finish()[1]) == len(DATA)


BARE_IMAGES = {"test/no-nc": "has none of python3, perl", "test/no-shell": "has no /bin/sh"}


@pytest.mark.parametrize(("image", "words"), BARE_IMAGES.items(), ids=BARE_IMAGES)
def test_without_a_relay_only_a_published_port_is_reached(stand_in, start, image, words):
    servers = "for port in 80 81; do busybox nc -ll -p $port -e cat & done"
    ready = "until [ $(cat /proc/net/tcp* | grep -c ' 0A ') = 2 ]; do sleep 0.005; done; echo ready"
    job = start(stand_in, image=image, ports=[80], argv=["/bin/ash", "-c", f"{servers}; {ready}; wait"])
    job.link.wait_for_text(job.id, b"ready")
    assert job.connect(80).exchange(b"hello") == b"hello"
    with pytest.raises(Refused, match=f"Cannot reach port 81 in the job's container: its image {words}"):
        job.connect(81)


def test_an_image_without_a_shell_cannot_be_entered(stand_in, start):
    job = start(stand_in, image="test/no-shell", argv=["/bin/ash", "-c", FOREVER])
    for terminal in (None, TERMINAL):
        with pytest.raises(Refused, match="Cannot enter the job's container: its image has no /bin/sh"):
            job.enter(["true"], terminal)


def test_trouble_with_the_engine_ends_visits_without_a_status_and_is_named(alone, start):
    job = start(alone)
    session = job.shell("echo $$; exec sleep 600", TERMINAL)
    pid = session.expect(b"\n")
    alone.engine.restart(live_restore=True)
    assert session.finish()[0] is None
    job.await_death(pid)

    alone.engine.stop()
    with pytest.raises(Refused, match="cannot reach the Docker engine"):
        job.enter(["true"])
    with pytest.raises(Refused, match="cannot reach the Docker engine"):
        job.connect(free_port())
    alone.engine.start()
