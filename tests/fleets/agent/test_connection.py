import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.waiting import wait_until

from .driver import FOREVER, PATIENCE_SECONDS, Host, Link, is_gone, workload


def test_unknown_messages_are_ignored_and_pings_answered(link: Link) -> None:
    link.send({"type": "from_the_future"})
    link.ping()
    assert link.messages[1:] == [{"type": "pong"}]


def test_the_agent_exits_when_its_input_ends_and_leaves_jobs_running(link: Link) -> None:
    [process] = link.processes(link.start(f"echo $$; {FOREVER}"))
    link.hang_up()
    assert not is_gone(process)


def test_the_agent_exits_when_its_output_breaks(link: Link) -> None:
    link.stdout.close()
    assert link.process.wait(PATIENCE_SECONDS) == 0


def test_the_agent_explains_input_that_is_no_frame(host: Host) -> None:
    link = host.connect(stderr=subprocess.PIPE)
    _, errors = link.process.communicate(b"not a frame", timeout=PATIENCE_SECONDS)
    assert link.process.returncode == 1
    assert errors == b"The dstackd agent cannot go on: expected a frame, got b'not a frame'\n"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGHUP])
def test_a_job_outlives_the_agent_s_process_group(host: Host, link: Link, number: int) -> None:
    job = link.start("echo before; until [ -e go ]; do sleep 0.01; done; echo after")
    link.wait_for_text(job, b"before")
    os.killpg(link.process.pid, number)
    link.process.wait(PATIENCE_SECONDS)
    (host.folder(job) / "work" / "go").touch()
    successor = host.connect()
    successor.sync()
    assert successor.ended(job)["exit_status"] == 0
    assert successor.output[job] == b"before\nafter\n"


def test_a_supervisor_keeps_nothing_of_the_agent(host: Host) -> None:
    with (host.state_dir.parent / "inherited").open("w") as inherited:
        link = host.connect(pass_fds=[inherited.fileno()], stderr=inherited)
    [supervisor] = link.processes(link.start(f"echo $PPID; {FOREVER}"))
    assert {Path(file.path).name for file in supervisor.open_files()} == {"output"}
    assert os.getsid(supervisor.pid) != os.getsid(link.process.pid)
    assert psutil.Process(link.process.pid).children() == []
    link.hang_up()
    assert link.stdout.read() == b""


@pytest.mark.parametrize("stamp", [{"epoch": 4, "generation": 99}, {"epoch": 5, "generation": 0}])
def test_an_older_sync_is_refused_and_does_no_harm(host: Host, stamp: dict[str, int]) -> None:
    host.epoch = 5
    old, new = host.connect(), host.connect()
    [process] = new.processes(new.start(f"echo $$; {FOREVER}"))
    old.sync(allocations={}, **stamp)
    old.wait_for("superseded")
    assert old.process.wait(PATIENCE_SECONDS) == 0
    assert not is_gone(process)


def test_an_equal_sync_is_obeyed(host: Host, link: Link) -> None:
    link.sync(generation=7)
    job = host.assign(workload())
    link.sync(generation=7)
    assert link.ended(job)["ending"] == "exited"


def test_hello_gives_the_highest_epoch_obeyed(host: Host, link: Link) -> None:
    link.sync(epoch=41)
    link.hang_up()
    assert host.connect().hello["epoch"] == 41


def test_an_old_agent_steals_no_news(host: Host, link: Link) -> None:
    job = link.start(f"trap 'echo bye; exit' TERM; echo hi; {FOREVER} & wait")
    link.wait_for_text(job, b"hi")
    successor = host.connect()
    successor.desire(job, "stop")
    assert successor.ended(job) == link.ended(job)
    assert successor.output[job] == link.output[job] == b"hi\nbye\n"


def test_a_link_that_reads_nothing_holds_up_neither_a_kill_nor_a_successor(host: Host, link: Link) -> None:
    job = link.start(f"echo $$; head -c 3000000 /dev/urandom; touch done; {FOREVER}")
    [process] = link.processes(job)
    wait_until((host.folder(job) / "work" / "done").exists)
    link.desire(job, "kill")
    wait_until(lambda: is_gone(process))
    assert host.connect().run()[0]["exit_status"] == 0


def test_an_idle_agent_and_supervisor_are_small_and_never_wake(link: Link) -> None:
    [supervisor] = link.processes(link.start(f"echo $PPID; {FOREVER}"))
    idlers = [psutil.Process(link.process.pid), supervisor]
    link.ping()
    wait_until(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in idlers))
    before = [each.num_ctx_switches() for each in idlers]
    assert link.is_silent_for(seconds=0.5)
    assert [each.num_ctx_switches() for each in idlers] == before
    assert all(each.memory_info().rss < 30e6 for each in idlers)
