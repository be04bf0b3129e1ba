"""Visits to a job, which must go the same way under both runtimes."""

import os
import random
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import pytest

from tests.support.services import free_port
from tests.support.waiting import wait_until

from .docker.conftest import engine, shared_stand_in  # noqa: F401
from .driver import FOREVER, Host
from .visiting import TERMINAL, Job, job_workload
from .visitor import Refused

DATA = random.Random(0).randbytes(4_000_000) + b"\r\n\0\x10\x11\x04"


@pytest.fixture(scope="module", params=["processes", "container"])
def in_container(request):
    return request.param == "container"


@pytest.fixture(scope="module")
def shared_host(in_container, request, tmp_path_factory):
    host = Host(tmp_path_factory.mktemp("host"))
    if in_container:
        host.docker_host = request.getfixturevalue("engine").docker_host
    yield host
    host.clean_up()


@pytest.fixture(scope="module")
def shared_job(shared_host, in_container):
    fields = {"env": {"GREETING": "hé llo"}, "working_dir": "deep/down"}
    return Job(shared_host.connect(), job_workload(in_container=in_container, **fields))


@pytest.fixture
def job(shared_job):
    """Whatever a test does with its visits, the job must run on."""
    with shared_job:
        yield shared_job
    shared_job.link.ping()
    assert not shared_job.link.received("ended", shared_job.id)


@pytest.fixture
def own_host(host, shared_host):
    host.docker_host = shared_host.docker_host
    return host


@pytest.fixture
def start(own_host, in_container):
    """Start a job of the test's own."""
    with ExitStack() as stack:
        link = own_host.connect()
        yield lambda script=FOREVER: stack.enter_context(
            Job(link, job_workload(script, in_container=in_container))
        )


def test_a_command_gives_its_two_streams_apart_and_its_status(job):
    assert job.shell("echo out; echo err >&2; [ -t 0 ] || exit 7").finish() == (7, b"out\n", b"err\n")
    assert job.shell("kill -SEGV $$").finish()[0] == 139
    assert job.enter(["printf", "[%s]", "", "a 'b'", "$HOME\n"]).finish()[1] == b"[][a 'b'][$HOME\n]"


def test_a_command_has_the_jobs_environment_and_working_folder(job):
    greeting, folder, cwd = job.output('echo "$GREETING"; echo "$DSTACK_WORKING_DIR"; pwd').splitlines()
    assert (greeting, cwd) == ("hé llo", folder)
    assert cwd.endswith("/deep/down")


def test_every_byte_passes_both_ways_and_output_goes_on_after_the_input_ends(job):
    assert job.shell("cat; echo end >&2").feed(DATA) == (0, DATA, b"end\n")


def test_a_command_need_not_read_its_input(job):
    assert job.shell("head -c 3").feed(DATA) == (0, DATA[:3], b"")


REFUSALS = {
    "a missing program": (["no-such-program"], "Cannot run no-such-program: No such file or directory."),
    "no program": ([], "There is no command to run."),
    "a NUL": (["echo", "a\0b"], "(?i)nul"),
}


@pytest.mark.parametrize(("argv", "words"), REFUSALS.values(), ids=REFUSALS)
def test_a_command_that_cannot_run_is_refused_in_words(job, argv, words):
    with pytest.raises(Refused, match=words):
        job.enter(argv)


def test_a_terminal_has_its_size_from_the_start_and_follows_a_resize(job):
    assert job.enter(["stty", "size"], TERMINAL).finish() == (0, b"31 97\r\n", b"")
    session = job.shell(
        "trap 'stty size >&2' WINCH; sleep 600 & echo ready; while :; do wait; done", TERMINAL
    )
    session.expect(b"ready")
    for columns in (2**20, 132):  # SSH allows more than a terminal does.
        session.send({"type": "resize", "terminal": {"rows": 50, "columns": columns}})
    session.expect(b"50 132\r\n")


def test_ctrl_c_ends_the_foreground_command_and_not_the_shell(job):
    session = job.interactive()
    session.type(b"sh -c 'echo $((2 * 4))x; exec sleep 600'\n")
    session.expect(b"8x")
    session.type(b"\x03")
    session.expect(b"^C")
    session.type(b"exit 5\n")
    assert session.finish()[0] == 5


def test_a_terminal_passes_on_every_key_at_once_and_outlasts_the_end_of_input(job):
    session = job.shell("stty raw -echo; echo ready; cat", TERMINAL)
    session.expect(b"ready\n")
    session.type(b"")
    for key in (b"\x10", b"\x11", b"\x00", b"\xff"):  # The first two would detach from Docker.
        session.type(key)
        assert session.expect(key) == b""


def test_a_signal_reaches_the_commands_group(job):
    session = job.shell("trap 'echo caught' USR1; sh -c 'echo ready; exec sleep 600'; echo child $?")
    session.expect(b"ready\n")
    session.send({"type": "signal", "name": "NONSENSE"})
    session.send({"type": "signal", "name": "USR1"})
    assert session.finish()[:2] == (0, f"caught\nchild {128 + signal.SIGUSR1}\n".encode())


def test_many_visits_are_open_at_once(job):
    with ThreadPoolExecutor(12) as pool:
        sessions = list(pool.map(job.enter, [["cat"]] * 12))
    results = [session.feed(b"%d" % number) for number, session in enumerate(sessions)]
    assert results == [(0, b"%d" % number, b"") for number in range(12)]


def test_a_port_carries_every_byte_and_answers_after_a_half_close(job):
    port = job.serve_once("cat; echo end")
    assert job.connect(port).exchange(DATA) == DATA + b"end\n"


def test_a_port_gets_all_that_a_visitor_sent_before_it_left(job):
    forward = job.connect(job.serve_once("wc -c >counting; mv counting count"))
    forward.socket.sendall(DATA)
    forward.close()
    assert int(job.output("until cat count; do sleep 0.005; done")) == len(DATA)


def test_a_port_that_cannot_be_reached_is_refused_in_words(job):
    port = free_port()
    with pytest.raises(Refused, match=f"Nothing listens on port {port} of the job."):
        job.connect(port)
    with pytest.raises(Refused, match=f"There is no port {2**16 + port}."):
        job.connect(2**16 + port)


@pytest.mark.parametrize("terminal", [None, TERMINAL], ids=["pipes", "terminal"])
def test_a_vanished_visitor_leaves_only_what_ran_under_nohup(job, terminal):
    kept = "(trap '' HUP; exec sh -c 'echo $$; exec sleep 600 </dev/null >/dev/null 2>&1') &"  # As nohup.
    session = job.shell(f"sleep 600 & echo $$ $!; {kept} wait", terminal)
    doomed, survivor = session.expect(b"\n").split(), session.expect(b"\n")
    session.close()
    job.await_death(*doomed)
    assert job.is_alive(survivor)


def test_a_vanished_visitor_leaves_nothing_of_an_interactive_shell(job):
    session = job.interactive()
    session.type(b"sh -c 'echo pids$((1 + 1)) $PPID $$; exec sleep 600'\n")
    session.expect(b"pids2")
    pids = session.expect(b"\n").split()
    session.close()
    job.await_death(*pids)


@pytest.mark.parametrize("command", ["sleep 600", "yes"])
def test_a_visitor_is_missed_though_its_streams_are_blocked(job, command):
    session = job.shell(f"echo $$; exec {command}")
    pid = session.expect(b"\n")
    session.socket.settimeout(0.2)
    with suppress(TimeoutError):
        while True:
            session.type(DATA[:100_000])
    session.close()
    job.await_death(pid)


def test_a_stop_does_not_wait_for_open_visits(start):
    job = start()  # With no limit on how long a stop may take.
    shells, forward = [job.interactive() for _ in range(3)], job.connect(job.serve_once("cat"))
    with socket.socket(socket.AF_UNIX) as stammerer:
        stammerer.connect(job.door)
        stammerer.sendall(b"\0")
        job.output("true")  # The door takes visitors in turn.

        job.link.desire(job.id, "stop")

        assert job.link.ended(job.id)["ending"] == "stopped"
    for shell in shells:
        shell.finish()
    assert forward.read_all() == b""


def test_a_job_that_ends_closes_its_visits_and_its_door(start):
    job = start("until [ -e end ]; do sleep 0.01; done; exit 3")
    session = job.interactive()
    session.type(b"touch end\n")
    session.finish()
    assert job.link.ended(job.id)["exit_status"] == 3
    with pytest.raises((FileNotFoundError, ConnectionRefusedError)):
        job.enter(["true"])


def test_visits_outlive_the_agent_and_its_bundle(start, own_host):
    job = start()
    session = job.enter(["cat"])
    os.killpg(job.link.process.pid, signal.SIGKILL)
    own_host.bundle.unlink()
    assert session.feed(b"still here") == (0, b"still here", b"")
    assert job.connect(job.serve_once("cat")).exchange(b"and new") == b"and new"


@pytest.fixture
def hold(own_host, in_container, request):
    """Return once a held workload has done all but start."""

    def is_ready(job_id):
        if in_container:
            return job_id in request.getfixturevalue("engine").containers()
        return (own_host.folder(job_id) / "files").exists()

    def hold(link):
        job_id = own_host.assign(job_workload("echo ran", in_container=in_container), "hold")
        link.sync()
        wait_until(partial(is_ready, job_id), what="it to get ready")
        return job_id

    return hold


def test_a_held_workload_starts_only_when_told_even_by_the_next_agent(own_host, hold, in_container):
    link = own_host.connect()
    held = hold(link)
    link.kill()
    own_host.allocations[held]["workload"] = None
    link = own_host.connect()
    Job(link, job_workload(in_container=in_container))  # A later one overtakes it.
    assert not link.received("started", held)

    link.desire(held, "run")

    assert (link.ended(held)["exit_status"], link.output[held]) == (0, b"ran\n")


def test_a_held_workload_can_be_stopped(own_host, hold):
    link = own_host.connect()
    held = hold(link)
    link.desire(held, "stop")
    assert (link.ended(held)["ending"], link.ended(held)["started"]) == ("stopped", False)
