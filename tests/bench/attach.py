"""Attach with OpenSSH, to a job on a real SSH host."""

import random
import socket
import statistics
import threading
import time
from contextlib import contextmanager

from tests.bench.figures import Figure, milliseconds_until
from tests.support.attachments import Attachment
from tests.support.deployments import Deployment
from tests.support.fleets import SMALL, SshFleet
from tests.support.lab import Lab
from tests.support.services import Postgres, Redis, free_port

COPY_MB = 500
# A request is `up` or `down`, and a size.
SERVER = """
import socket, sys
server = socket.create_server(("127.0.0.1", int(sys.argv[1])))
print("held", flush=True)
piece = bytes(10**6)
while True:
    with server.accept()[0] as client, client.makefile("rb") as request:
        way, megabytes = request.readline().split()
        for _ in range(int(megabytes)):
            client.sendall(piece) if way == b"down" else request.read(len(piece))
        client.sendall(b"!")
"""


def attach(folder):
    with Postgres(durable=True) as postgres, Redis() as redis:
        yield from measure(Deployment.production(folder, postgres, redis, local_blocks=0))


def attach_embedded(folder):
    yield from measure(Deployment.embedded(folder, local_blocks=0))


def measure(deployment):
    with Lab() as lab, deployment as server:
        api, fleet, port = server.api, SshFleet(server.api), free_port()
        fleet.start(lab.host(), blocks=2)
        yield median(
            "running to a tunnel, a log line and a command", [readiness(fleet) for _ in range(10)], 500
        )

        run = fleet.submit(f'mkfifo lines; cat <>lines & python3 -c "$SERVER" {port}', env={"SERVER": SERVER})
        api.wait_for_output(run, b"held")
        with Attachment(api, run) as job:
            yield median("a printed line to the client", line_delays(job), 200)
            yield median("a keystroke to its echo", echo_delays(job), 20)
            local = job.forward(port)
            for way in ("down", "up"):
                began = time.monotonic()
                transfer(local, way, COPY_MB)
                speed = COPY_MB / (time.monotonic() - began)
                yield Figure(f"a forwarded port, {way}", speed, "MB/s", at_least=30)
            with copying(local):
                took = milliseconds_until(server, "done", "true", count=20, resources=SMALL)
                yield Figure("submit to done beside a copy, median of 20", took["p50"], "ms", at_most=400)
        assert "Traceback" not in server.log(), server.log()


def median(name, seconds, target):
    return Figure(
        f"{name}, median of {len(seconds)}", statistics.median(seconds) * 1000, "ms", at_most=target
    )


def readiness(fleet):
    run = fleet.api.wait(fleet.submit("echo held; sleep 600"), "running")
    began = time.monotonic()
    with Attachment(fleet.api, run) as job:
        shared = ["-S", str(job.folder / "master")]
        job.ssh += [*shared, "-o", "ControlMaster=auto"]
        assert job.logs().recv(30) == b"held\n"
        job.run("true")
        took = time.monotonic() - began
    fleet.api.stop(run, abort=True)
    fleet.api.wait(run)
    time.sleep(2.5)  # So that the server lets go of its connection to the host, and the next one starts cold.
    return took


def line_delays(job):
    logs, console, delays = job.logs(), job.console("job", "echo in; cat >lines"), []
    logs.recv(30)
    console.expect("in\r")
    for number in range(50):
        time.sleep(random.uniform(0, 0.3))
        began = time.monotonic()
        console.type(f"{number}\n")
        assert logs.recv(30) == b"%d\n" % number
        delays.append(time.monotonic() - began)
    return delays


def echo_delays(job):
    console, delays = job.console("-t", "job", "echo in; cat >/dev/null"), []
    console.expect("in\r")
    for _ in range(100):
        time.sleep(random.uniform(0, 0.05))
        began = time.monotonic()
        console.type("x")
        console.expect("x")
        delays.append(time.monotonic() - began)
    return delays


def transfer(port, way, megabytes):
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(f"{way} {megabytes}\n".encode())
        for _ in range(megabytes if way == "up" else 0):
            connection.sendall(bytes(10**6))
        received = sum(map(len, iter(lambda: connection.recv(2**20), b"")))
    assert received == (megabytes * 10**6 if way == "down" else 0) + 1


@contextmanager
def copying(port):
    done = threading.Event()

    def keep_copying():
        while not done.is_set():
            transfer(port, "down", 100)

    thread = threading.Thread(target=keep_copying)
    thread.start()
    yield
    assert thread.is_alive()
    done.set()
    thread.join()
