import sys

import psutil
import pytest

from tests.support.waiting import wait_until

from .driver import FOREVER, PATIENCE_SECONDS, TIME_TO_SET_A_TRAP, Host, Link, is_gone

# Prints a line for each SIGTERM, and carries on.
STUBBORN = f"trap 'echo term' TERM; echo $$; while true; do (trap '' TERM; exec {FOREVER}) & wait; done"


@pytest.mark.parametrize(("script", "status"), [("true", 0), ("exit 3", 3), ("kill -9 $$", 137)])
def test_the_exit_status_is_the_main_process_s(link: Link, script: str, status: int) -> None:
    ended, _ = link.run(f"(exit 9) & {script}")
    assert (ended["ending"], ended["started"], ended["exit_status"]) == ("exited", True, status)


def test_what_a_job_leaves_behind_is_gone_when_it_ends(link: Link) -> None:
    ended, output = link.run(f"trap '' TERM; {FOREVER} & echo $!; (setsid {FOREVER} & echo $!)")
    assert ended["exit_status"] == 0
    assert [psutil.pid_exists(int(pid)) for pid in output.split()] == [False, False]


def test_a_process_that_keeps_changing_its_pid_is_killed_too(link: Link) -> None:
    hop = (
        f"import os, time\nend = time.monotonic() + {PATIENCE_SECONDS / 2}\n"
        "while time.monotonic() < end: os.fork() and os._exit(0)\nprint('escaped')"
    )
    ended, output = link.run(argv=[sys.executable, "-IS", "-c", hop])
    assert (ended["ending"], output) == ("exited", b"")


def test_orphans_are_reaped_while_the_job_runs(link: Link) -> None:
    job = link.start(f"echo $PPID; (true &); (true &); echo forked; exec {FOREVER}")
    [supervisor] = link.processes(job)
    link.wait_for_text(job, b"forked")
    wait_until(lambda: len(supervisor.children()) == 1)


def test_a_job_that_kills_its_process_group_spares_the_supervisor(link: Link) -> None:
    ended, _ = link.run("kill -9 0")
    assert (ended["ending"], ended["exit_status"]) == ("exited", 137)


@pytest.mark.parametrize("launcher", ["", "setsid"], ids=["same session", "own session"])
def test_a_stop_lets_the_trainer_save_after_its_shell_has_died(link: Link, launcher: str) -> None:
    save = "echo saving; until [ -e go ]; do sleep 0.01; done; echo saved; exit"
    job = link.start(f"""echo $$; {launcher} bash -c 'trap "{save}" TERM; {FOREVER} & echo up; wait'; true""")
    [shell] = link.processes(job)
    link.wait_for_text(job, b"up")
    link.desire(job, "stop")
    link.wait_for_text(job, b"saving")
    wait_until(lambda: not shell.is_running())
    (link.host.folder(job) / "work" / "go").touch()
    assert (link.ended(job)["ending"], link.ended(job)["exit_status"]) == ("stopped", 143)
    assert link.output[job].endswith(b"saved\n")


def test_a_stop_wakes_a_suspended_job(link: Link) -> None:
    job = link.start("trap 'exit 7' TERM; echo $$; kill -STOP $$")
    [process] = link.processes(job)
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    link.desire(job, "stop")
    assert link.ended(job)["exit_status"] == 7


def test_a_stop_reaches_processes_that_are_just_being_forked(link: Link) -> None:
    job = link.start(f"for i in {{1..200}}; do {FOREVER} & done; wait")
    link.desire(job, "stop")
    assert link.ended(job)["ending"] == "stopped"


def test_repeating_a_stop_neither_signals_again_nor_restarts_the_clock(link: Link) -> None:
    job = link.start(STUBBORN, stop_seconds=1)
    link.processes(job)

    def has_ended_after_another_stop() -> bool:
        link.desire(job, "stop")
        link.ping()
        return bool(link.received("ended", job))

    wait_until(has_ended_after_another_stop)
    assert (link.ended(job)["ending"], link.ended(job)["exit_status"]) == ("stopped", 137)
    assert link.output[job].count(b"term") <= 1  # A stalled job is killed before it can tell.


def test_a_kill_gives_no_warning(link: Link) -> None:
    job = link.start(STUBBORN)
    link.processes(job)
    link.desire(job, "kill")
    assert (link.ended(job)["ending"], link.ended(job)["exit_status"]) == ("stopped", 137)
    assert b"term" not in link.output[job]


def test_a_kill_overrides_a_stop_without_limit(link: Link) -> None:
    job = link.start(STUBBORN, stop_seconds=None)
    link.processes(job)
    link.desire(job, "stop")
    link.wait_for_text(job, b"term")
    link.desire(job, "kill")
    assert link.ended(job)["exit_status"] == 137


def test_a_job_times_out_gracefully_with_no_agent_there(host: Host, link: Link) -> None:
    job = link.start(
        f"trap 'echo saved; exit' TERM; echo $PPID; {FOREVER} & wait", max_seconds=TIME_TO_SET_A_TRAP
    )
    [supervisor] = link.processes(job)
    link.kill()
    wait_until(lambda: is_gone(supervisor))
    successor = host.connect()
    successor.desire(job, "stop")
    assert successor.ended(job)["ending"] == "timed_out"
    assert successor.output[job].endswith(b"saved\n")


@pytest.mark.parametrize("seconds", [2**31, 10**400], ids=["decades", "beyond a float"])
def test_very_long_limits_do_not_overflow(link: Link, seconds: int) -> None:
    job = link.start(STUBBORN, max_seconds=seconds, stop_seconds=seconds)
    link.processes(job)
    link.desire(job, "stop")
    link.wait_for_text(job, b"term")
    link.desire(job, "kill")
    assert link.ended(job)["ending"] == "stopped"
