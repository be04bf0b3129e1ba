"""The SSH endpoint, with OpenSSH, on the local fleet."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from hashlib import sha256
from urllib.parse import urlencode

import psutil
import pytest
from websockets.exceptions import InvalidStatus

from dstackd.core.ssh_keys import generate_key_pair
from tests.support.api import latest
from tests.support.attachments import Attachment, exchange
from tests.support.machines import is_alive
from tests.support.ports import free_port
from tests.support.waiting import wait_until

HOLD = "echo held; until [ -e release ]; do sleep 0.05; done; echo released"
# It answers only at the end of the request, with a digest and then the request itself.
ECHO_SERVER = """
import hashlib, socketserver, sys
class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        data = self.rfile.read()
        self.wfile.write(hashlib.sha256(data).digest() + data)
socketserver.ThreadingTCPServer.request_queue_size = 100
server = socketserver.ThreadingTCPServer(("127.0.0.1", int(sys.argv[1])), Echo)
print("held", flush=True)
server.serve_forever()
"""


@pytest.fixture
def attach(server):
    """Starts a task, and returns it with an `Attachment` once it has printed `held`."""

    def start(command=HOLD, **fields):
        run = server.api.submit(command, **fields)
        server.api.wait_for_output(run, b"held")
        return run, stack.enter_context(Attachment(server.api, run))

    with ExitStack() as stack:
        yield start


def echo_job(attach):
    port = free_port()
    return port, *attach(f'{sys.executable} -c "$SERVER" {port}', env={"SERVER": ECHO_SERVER})


def echoed(data):
    return sha256(data).digest() + data


def test_a_command_runs_as_the_job_does(attach):
    run, job = attach("pwd > here; " + HOLD, env={"GREETING": "it's $me"})
    noise = os.urandom(5_000_000)

    failed = job.attempt("echo out; echo err >&2; exit 7")

    assert (failed.returncode, failed.stdout, failed.stderr) == (7, b"out\n", b"err\n")
    assert job.run('echo "$GREETING" $DSTACK_RUN_ID; [ "$(cat here)" = "$PWD" ]') == f"it's $me {run['id']}\n"
    assert job.attempt("cat", stdin=noise).stdout == noise
    assert job.attempt("kill -9 $$").returncode == 137
    assert job.call(*job.ssh, "job", stdin=b"echo from $((1 + 1)) lines\n").stdout == b"from 2 lines\n"


def test_neither_side_needs_to_read_all_that_the_other_writes(attach):
    _, job = attach()

    for _ in range(5):
        assert job.run("head -c 1000000 /dev/zero", stdin=bytes(10_000_000)) == "\0" * 1_000_000
    assert job.call("sh", "-c", '"$@" job yes | head -1', "sh", *job.ssh).stdout == b"y\n"


def test_a_shell_has_a_real_terminal(attach):
    _, job = attach()
    shell = job.console("job", rows=31, columns=97)

    shell.type("echo $(stty size) $TERM ${PAGER-no} pager\n")
    shell.expect("31 97 vt220 no pager")
    shell.type("""sh -c 'trap "stty size" WINCH; sleep 600 & echo at-$((6 * 7)); while :; do wait; done'\n""")
    shell.expect("at-42")
    shell.resize(50, 132)
    shell.expect("50 132")
    shell.type("\x03")
    shell.expect(r"[$#] $")
    shell.type("echo status $?; sleep 600 & exit 3\n")

    shell.expect("status 130")
    assert shell.wait() == 3


def test_files_are_copied_by_scp_sftp_and_rsync(attach):
    _, job = attach()
    (job.folder / "data").write_bytes(data := os.urandom(3_000_000))

    copies = [
        job.call("scp", *job.options, "data", "job:one"),
        job.call("scp", "-O", *job.options, "job:one", "by-scp"),
        job.call("sftp", *job.options, "-b-", "job", stdin=b"rename one two\nget two by-sftp\n"),
        job.call("rsync", "-e", " ".join(job.ssh), "job:two", "by-rsync"),
    ]

    assert [copy.returncode for copy in copies] == [0] * 4, copies
    assert {path.read_bytes() for path in job.folder.glob("by-*")} == {data}


def test_one_connection_carries_what_an_ide_needs(attach):
    port, _, job = echo_job(attach)
    shared = ["-S", str(job.folder / "master"), "-o", "ServerAliveInterval=1", "-oServerAliveCountMax=60"]
    local, socks = free_port(), free_port()
    job.console(*shared, "-MN", "-L", f"{local}:127.0.0.1:{port}", "-D", str(socks), "job")
    wait_until((job.folder / "master").exists)
    requests = [os.urandom(100_000 * number) for number in range(20)]
    # None of these ends before all have begun.
    meet = "touch in-$$; until [ $(ls in-* | wc -l) = 20 ]; do sleep 0.1; done"

    with ThreadPoolExecutor(40) as pool:
        sessions = pool.map(lambda _: job.call(*job.ssh, *shared, "job", meet).returncode, range(20))
        replies = pool.map(lambda request: exchange(local, request), requests)
        assert list(replies) == [echoed(request) for request in requests]
        assert list(sessions) == [0] * 20

    with socket.create_connection(("127.0.0.1", socks)) as proxy, proxy.makefile("rb") as reply:
        proxy.sendall(b"\4\1" + port.to_bytes(2) + b"\0\0\0\1\0localhost\0")  # SOCKS 4a.
        assert reply.read(8)[1] == 90
        proxy.sendall(b"hello")
        proxy.shutdown(socket.SHUT_WR)
        assert reply.read() == echoed(b"hello")


def test_only_the_jobs_own_open_ports_are_forwarded(attach):
    port, _, job = echo_job(attach)
    closed = free_port()

    def complaint(target):
        local, console = job.tunnel("-L", target)
        assert exchange(local, b"hello") == b""
        return console.expect("open failed: (.*)\r")[1].decode().strip()

    assert (
        complaint(f":localhost:{closed}") == f"connect failed: Nothing listens on port {closed} of the job."
    )
    assert "Only the job's own ports" in complaint(f":127.0.0.2:{port}")
    reverse = job.call(
        *job.ssh, "-oExitOnForwardFailure=yes", "-R", f"{closed}:localhost:{port}", "job", "true"
    )
    assert b"remote port forwarding failed" in reverse.stderr


def test_a_client_that_vanishes_leaves_nothing_behind_and_its_job_runs_on(server, attach):
    port, run, job = echo_job(attach)
    shell, blocked = job.console("job"), job.stuck_session()
    shell.type("sh -c 'echo pid $$; exec sleep 600'\n")
    guests = [psutil.Process(int(console.expect(r"pid (\d+)")[1])) for console in (shell, blocked)]
    supervisor = guests[1].parent().parent()
    local, tunnel = job.tunnel("-L", f":localhost:{port}")

    with socket.create_connection(("127.0.0.1", local)):
        wait_until(lambda: len(supervisor.children()) == 4, what="the job and three visits")
        for console in (shell, blocked, tunnel):
            console.vanish()
        wait_until(lambda: len(supervisor.children()) == 1, what="the visits to end")

    wait_until(lambda: not any(map(is_alive, guests)))
    assert server.api.get(run)["status"] == "running"


def test_one_session_of_a_connection_can_be_given_up_alone(attach):
    _, job = attach()
    shared = ["-S", str(job.folder / "master")]
    job.console(*shared, "-MN", "job")
    wait_until((job.folder / "master").exists)
    session = job.console(*shared, "job", "echo pid $$; exec sleep 600")
    guest = psutil.Process(int(session.expect(r"pid (\d+)")[1]))

    session.vanish()
    assert job.call(*job.ssh, *shared, "job", "true").returncode == 0  # Only now does OpenSSH say so.
    wait_until(lambda: not is_alive(guest))
    assert job.call(*job.ssh, *shared, "-O", "check", "job").returncode == 0


def test_an_open_shell_does_not_delay_a_stop(server, attach):
    run, job = attach(stop_duration="1h")
    shell = job.console("job")
    shell.type("echo at-$((6 * 7))\n")
    shell.expect("at-42")

    server.api.stop(run)

    assert server.api.wait(run)["status"] == "terminated"
    assert shell.wait() != 0
    late = job.attempt("true")
    assert (late.returncode, late.stderr) == (255, b"dstackd: The job has ended.\n")


def test_logs_are_live_whole_and_end_with_the_run(server, attach):
    run, job = attach(HOLD + "; head -c 3000000 /dev/zero")
    logs, (_, idle_tunnel) = job.logs(), job.tunnel("-D")
    assert logs.recv(30) == b"held\n"
    assert logs.ping().wait(30)
    since = job.logs("?" + urlencode({"start_time": datetime.now(UTC).isoformat()}))

    job.attempt("touch release")

    rest = b"released\n" + bytes(3_000_000)
    assert b"".join(logs) == rest
    assert server.api.get(run)["status"] == "done"
    assert b"".join(since) == rest
    assert b"".join(job.logs()) == b"held\n" + rest
    idle_tunnel.expect("The job has ended")


def test_logs_refuse_a_bad_request_and_a_browsers_page(attach):
    _, job = attach()
    for query, options, status in [("?start_time=noon", {}, 400), ("", {"origin": "https://a.test"}, 403)]:
        with pytest.raises(InvalidStatus) as refusal:
            job.logs(query, **options)
        assert refusal.value.response.status_code == status
    assert exchange(job.forward(10999), b"\xff nonsense\r\n\r\n")[:12] in (b"", b"HTTP/1.1 400")


def test_the_endpoint_lets_in_only_a_known_key_for_a_known_job(server, attach):
    run, job = attach()
    strangers = [{"key": generate_key_pair("").private}, {"username": run["id"]}, {"username": "root"}]

    for stranger in strangers:
        with Attachment(server.api, run, **stranger) as attachment:
            assert b"Permission denied (publickey)" in attachment.attempt("true").stderr
    assert job.call(*job.ssh, "gate", "true").returncode == 255


def test_a_dev_environment_ends_once_nobody_has_been_attached_for_a_while(server):
    api = server.api
    configuration = {"type": "dev-environment", "inactivity_duration": "1h"}

    def apply():
        spec = {"run_name": "idler", "configuration": configuration}
        return api.post("runs/apply", {"plan": {"run_spec": spec}, "force": True})

    def inactive_seconds():
        return latest(api.get(run))["inactivity_secs"]

    run = apply()
    wait_until(lambda: (inactive_seconds() or 0) >= 3)
    with Attachment(api, run) as job:
        job.forward(10999)
        wait_until(lambda: inactive_seconds() == 0)
        configuration["inactivity_duration"] = "3s"  # With the lease, it outlasts a stall of the server.
        apply()
        wait_until(lambda: latest(api.get(run))["deployment_num"] == 1)
        assert api.get(run)["status"] == "running"

    assert latest(api.wait(run))["termination_reason"] == "inactivity_duration_exceeded"
