"""Output, exits and stops, and what is left when a part of the host fails."""

import json
import random
from contextlib import ExitStack

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleets.agent.docker.console import Newlines
from tests.support.waiting import wait_until

from ..driver import TIME_TO_SET_A_TRAP, Host
from .driver import Docker

# In a session of its own, under a shell that dies of the signal at once.
TRAINER = """
setsid sh -c 'trap "sleep 0.5; echo saved; exit" TERM; echo ready; while :; do sleep 0.05; done' 2>/dev/null
echo never
"""
STUBBORN = "trap '' TERM; echo ready; while :; do sleep 1; done"


def outcome(docker, job_id):
    ended = docker.link.ended(job_id)
    return ended["ending"], ended["exit_status"]


def kill_supervisor(docker, job_id):
    claim = json.loads((docker.host.folder(job_id) / "claim").read_text())
    psutil.Process(claim["supervisor_pid"]).kill()


@given(st.lists(st.sampled_from([b"\r", b"\n", b"x"])).map(b"".join), st.integers(1, 4))
def test_a_terminal_s_newlines_are_undone_wherever_the_stream_is_cut(printed, size):
    sent, newlines = printed.replace(b"\n", b"\r\n"), Newlines()
    pieces = [sent[start : start + size] for start in range(0, len(sent), size)]
    assert b"".join(map(newlines.restore, [*pieces, b""])) == printed


def test_every_byte_and_the_exit_status_come_back(docker, tmp_path):
    data = random.Random(0).randbytes(2**20) + b"a\r\nb\n\r\r\n\t\0\r"
    (tmp_path / "data").write_bytes(data)
    mounts = [{"source": str(tmp_path / "data"), "target": "/data"}]

    ended, output = docker.run("[ -t 1 ] && echo first >&2; sleep 600 & cat /data; exit 3", mounts=mounts)

    assert (ended["ending"], ended["exit_status"], ended["message"]) == ("exited", 3, "")
    assert output == b"first\n" + data
    assert docker.containers() == []
    assert docker.run("kill -SEGV $$")[0]["exit_status"] == 139
    assert docker.run("yes", log_bytes_per_hour=1000)[0]["ending"] == "over_log_quota"


def test_a_job_that_outgrows_its_memory_is_told_so(docker):
    ended, _ = docker.run("dd if=/dev/zero of=/dev/null bs=64M", memory_bytes=16 * 2**20)
    assert (ended["ending"], ended["exit_status"]) == ("exited", 137)
    assert ended["message"] == "The job ran out of memory: a process was killed for using up its 16 MiB."


def test_a_stop_or_a_time_limit_lets_a_trainer_under_a_shell_save(docker):
    timed = docker.hold(TRAINER, max_seconds=TIME_TO_SET_A_TRAP)
    stopped = docker.hold(TRAINER, user="nobody")

    docker.link.desire(stopped, "stop")

    assert [outcome(docker, job_id) for job_id in (stopped, timed)] == [("stopped", 143), ("timed_out", 143)]
    assert [docker.link.output[job_id] for job_id in (stopped, timed)] == [b"ready\nsaved\n"] * 2
    assert docker.containers() == []


def test_a_job_that_ignores_a_stop_is_killed_at_its_limit_or_by_an_abort(docker):
    limited, aborted = docker.hold(STUBBORN, stop_seconds=1), docker.hold(STUBBORN)
    for job_id in (aborted, limited):
        docker.link.desire(job_id, "stop")

    assert outcome(docker, limited) == ("stopped", 137)
    assert docker.containers() == [aborted]
    docker.link.desire(aborted, "kill")
    assert outcome(docker, aborted) == ("stopped", 137)


def test_an_image_without_a_shell_is_stopped_through_its_init(stand_in):
    script = "trap 'echo saved; exit 0' TERM; echo ready; sleep 600 & wait"
    job_id = stand_in.hold(image="test/no-shell", argv=["/bin/ash", "-c", script])
    stand_in.link.desire(job_id, "stop")
    assert (outcome(stand_in, job_id), stand_in.link.output[job_id]) == (("stopped", 0), b"ready\nsaved\n")


@pytest.fixture
def neighbour(engine, tmp_path_factory):
    """Another agent that uses the same engine."""
    host = Host(tmp_path_factory.mktemp("neighbour"))
    with ExitStack() as stack:
        stack.callback(host.clean_up)
        yield stack.enter_context(Docker(host, engine))


def test_a_container_does_not_outlive_its_supervisor_nor_a_job_its_container(docker, neighbour):
    bystander = neighbour.hold()
    orphaned, removed = docker.hold(), docker.hold()

    kill_supervisor(docker, orphaned)
    ended = docker.link.ended(orphaned)
    assert (ended["ending"], ended["message"]) == ("lost", "The job's supervisor process was killed.")
    assert docker.containers() == [removed]

    docker.engine.request("DELETE", f"/containers/dstackd-{removed}?force=true")
    assert outcome(docker, removed) in [("lost", None), ("exited", 137)]  # The kill may be seen first.

    docker.release_all()
    assert neighbour.engine.inspect(bystander)["State"]["Running"]


def test_a_container_left_by_an_earlier_agent_is_swept_with_its_volume(stand_in):
    job_id = stand_in.hold(image="test/app")
    stand_in.link.kill()
    kill_supervisor(stand_in, job_id)
    stand_in.host.folder(job_id).rename(stand_in.host.state_dir.parent / "lost")
    stand_in.host.allocations.clear()
    assert stand_in.engine.volumes()

    stand_in.reconnect()

    wait_until(lambda: not stand_in.containers() and not stand_in.engine.volumes())


def test_a_job_outlives_an_engine_s_restart_only_with_live_restore(alone, tmp_path):
    mounts = [{"source": str(tmp_path), "target": "/host"}]
    # What it prints while nobody is attached is lost, so it keeps talking.
    script = "echo ready; cd /host; until [ -e end ]; do sleep 0.05; [ -e talk ] && echo again; done; exit 5"
    survivor = alone.hold(script, mounts=mounts)
    alone.engine.restart(live_restore=True)
    (tmp_path / "talk").touch()
    alone.link.wait_for_text(survivor, b"again\n" * 5)
    (tmp_path / "end").touch()
    assert outcome(alone, survivor) == ("exited", 5)
    assert "some output may be missing" in alone.link.ended(survivor)["message"]

    victim = alone.hold()
    alone.engine.restart(live_restore=False)
    assert outcome(alone, victim) == ("lost", None)
    assert "engine restarted, which ended the job's container" in alone.link.ended(victim)["message"]


def test_while_the_engine_is_down_jobs_can_be_stopped_and_new_ones_say_why_they_fail(alone):
    stopped, forgotten = alone.hold(), alone.hold()
    alone.engine.stop()

    alone.link.desire(stopped, "stop")
    assert outcome(alone, stopped) == ("stopped", None)
    ended, _ = alone.run()
    assert ended["ending"] == "no_container"
    assert "cannot reach the Docker engine" in ended["message"]

    alone.engine.start()
    assert outcome(alone, forgotten) == ("lost", None)
    assert alone.output("echo back") == "back\n"
