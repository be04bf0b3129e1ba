import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from fleets.agent.protocol import Desired
from tests.support.waiting import freeze, wait_until

from .driver import FOREVER, Host, Link, is_gone, workload

# Prints the ids of its supervisor, itself, and a daemon that has dropped every tie to it.
SCATTERED = f"echo $PPID; echo $$; (env -i setsid sh -c 'echo $$; exec {FOREVER}' &); {FOREVER}"


def test_a_job_runs_once_whatever_is_repeated(host: Host, link: Link, tmp_path: Path) -> None:
    rival = host.connect()
    job = host.assign(workload(f"echo ran >> {tmp_path}/runs"))
    for each in (link, rival, link):
        each.sync(generation=1)
    assert link.ended(job) == rival.ended(job)
    successor = host.connect()
    successor.sync()
    assert successor.ended(job) == link.ended(job)
    link.sync()
    link.ping()
    assert (tmp_path / "runs").read_text() == "ran\n"


def test_killing_agents_in_mid_burst_loses_no_job_and_repeats_none(host: Host, tmp_path: Path) -> None:
    jobs = [host.assign(workload(f"echo {number} >> {tmp_path}/runs")) for number in range(40)]
    for job in jobs[3::8]:
        link = host.connect()
        link.sync()
        wait_until(host.folder(job).exists)
        os.killpg(link.process.pid, signal.SIGKILL)
    link = host.connect()
    link.sync()
    assert {link.ended(job)["ending"] for job in jobs} == {"exited"}
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(40))


@pytest.mark.parametrize("desired", ["stop", "kill"])
def test_a_job_stopped_before_it_began_never_starts(host: Host, link: Link, desired: Desired) -> None:
    job = host.assign(workload(), desired)
    link.sync()
    ended = link.ended(job)
    link.desire(job, "run")
    link.ping()
    assert (ended["ending"], ended["started"]) == ("stopped", False)
    assert host.is_empty()


def test_a_job_that_the_host_should_have_but_lacks_is_lost(host: Host, link: Link) -> None:
    job = host.assign(None)
    link.sync()
    assert (link.ended(job)["ending"], link.ended(job)["started"]) == ("lost", False)


@pytest.mark.parametrize("name", ["../escape", "", ".", "job\0"])
def test_an_id_that_is_no_uuid_is_refused(host: Host, link: Link, name: str) -> None:
    host.allocations[name] = {"desired": "run", "workload": workload(), "output_offset": 0}
    link.sync()
    assert link.ended(name)["ending"] == "failed_to_start"
    assert {path.name for path in host.state_dir.rglob("*")} == {"fence", "trash", "workloads"}


def test_nothing_is_reported_or_released_before_the_first_sync(host: Host, link: Link) -> None:
    link.run("echo hi")
    successor = host.connect()
    successor.ping()
    assert successor.messages[1:] == [{"type": "pong"}]
    assert not host.is_empty()


def test_a_released_job_is_killed_and_removed_without_a_word(host: Host, link: Link) -> None:
    job = link.start(SCATTERED)
    processes = link.processes(job, 3)
    link.release(job)
    wait_until(host.is_empty)
    link.ping()
    assert all(map(is_gone, processes))
    assert not link.received("ended")


def test_release_removes_deep_and_read_only_trees_and_follows_no_link(link: Link, tmp_path: Path) -> None:
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset" / "keep").touch()
    deep = "/".join(["deep"] * 1100)
    script = (
        f"mkdir -p a/b {deep} && touch a/b/c && ln -s {tmp_path}/dataset a/ && chmod 0 a/b && chmod 500 a ."
    )
    ended, _ = link.run(script)
    assert ended["exit_status"] == 0
    link.release(ended["id"])
    wait_until(link.host.is_empty)
    assert (tmp_path / "dataset" / "keep").exists()


def test_no_job_starts_until_leftovers_are_gone(host: Host, link: Link) -> None:
    supervisor, leftover = link.processes(link.start(f"echo $PPID; echo $$; {FOREVER}"), 2)
    host.allocations.clear()
    successor = host.connect()
    freeze(supervisor.pid)
    try:
        job = successor.start(f"test -e /proc/{leftover.pid}")
        successor.ping()
        assert not host.folder(job).exists()
    finally:
        supervisor.resume()
    assert successor.ended(job)["exit_status"] == 1


@pytest.mark.parametrize("watched", [True, False], ids=["watched", "unwatched"])
def test_a_killed_supervisor_s_job_is_killed_and_lost(host: Host, link: Link, watched: bool) -> None:
    [neighbour] = link.processes(link.start(f"echo $$; {FOREVER}"))
    job = link.start(SCATTERED)
    supervisor, *survivors = link.processes(job, 3)
    if not watched:
        link.hang_up()
    supervisor.kill()
    if not watched:
        link = host.connect()
        link.sync()
    ended = link.ended(job)
    assert (ended["ending"], ended["started"]) == ("lost", True)
    assert "supervisor" in ended["message"]
    assert all(map(is_gone, survivors))
    assert not is_gone(neighbour)


def test_a_killed_supervisor_s_job_is_killed_on_release(host: Host, link: Link) -> None:
    job = link.start(SCATTERED)
    supervisor, *survivors = link.processes(job, 3)
    link.hang_up()
    supervisor.kill()
    host.connect().release(job)
    wait_until(host.is_empty)
    assert all(map(is_gone, survivors))


def test_after_a_reboot_a_job_is_lost_and_not_run_again(host: Host, link: Link) -> None:
    job = link.start(f"echo $PPID; echo $$; exec {FOREVER}")
    processes = link.processes(job, 2)
    link.kill()
    for process in processes:
        process.kill()
    claim = host.folder(job) / "claim"
    claim.write_text(json.dumps(json.loads(claim.read_text()) | {"boot_id": "an earlier one"}))
    successor = host.connect()
    successor.sync()
    assert successor.ended(job)["ending"] == "lost"
    assert "rebooted" in successor.ended(job)["message"]
    assert successor.output[job] == link.output[job]


def test_a_job_whose_folder_vanishes_is_lost_and_not_run_again(host: Host, link: Link) -> None:
    job = link.start(f"echo $$; exec {FOREVER}")
    [process] = link.processes(job)
    subprocess.run(["rm", "-r", host.state_dir], check=True)
    link.sync()
    link.ping()
    process.kill()
    assert link.ended(job)["ending"] == "lost"


def test_jobs_leave_the_agent_no_children_and_no_descriptors(link: Link) -> None:
    agent = psutil.Process(link.process.pid)
    descriptors = agent.num_fds()
    for _ in range(10):
        link.release(link.run("echo hi")[0]["id"])
    wait_until(link.host.is_empty)
    link.ping()
    assert (agent.children(), agent.num_fds()) == ([], descriptors)
