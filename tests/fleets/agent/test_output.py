import resource
import time
from pathlib import Path

import psutil

from fleets.agent.protocol import MAX_CHUNK_BYTES, OUTPUT_WINDOW_BYTES
from fleets.agent.recorder import Quota
from tests.support.waiting import wait_until

from .driver import FOREVER, Host, Link

UNLIMITED = (resource.RLIM_INFINITY, resource.RLIM_INFINITY)


def test_every_byte_comes_back_exactly(link: Link, tmp_path: Path) -> None:
    data = bytes(range(256)) * 12_345
    (tmp_path / "data").write_bytes(data)
    assert link.run(f"cat {tmp_path}/data")[1] == data
    assert max(message["size"] for message in link.received("output")) <= MAX_CHUNK_BYTES


def test_nothing_is_lost_at_exit(link: Link) -> None:
    jobs = [link.start("printf out; printf err >&2; printf path > /dev/stdout") for _ in range(20)]
    for job in jobs:
        link.ended(job)
        assert link.output[job] == b"outerrpath"


def test_output_resumes_at_the_offset_first_seen(host: Host, link: Link) -> None:
    job = link.run("printf 0123456789")[0]["id"]
    successor = host.connect()
    for offset in (4, 0, 9):
        host.allocations[job]["output_offset"] = offset
        successor.sync()
    successor.ended(job)
    successor.ping()
    assert successor.output[job] == b"456789"


def test_output_waits_for_the_window_and_the_end_for_the_output(host: Host, link: Link) -> None:
    link.acknowledges = False
    job = link.start(f"head -c {OUTPUT_WINDOW_BYTES + 100} /dev/zero")
    wait_until((host.folder(job) / "ending").exists)
    link.read_until(lambda: len(link.output[job]) >= OUTPUT_WINDOW_BYTES)
    link.send({"type": "ack", "size": 60})
    link.ping()
    assert (len(link.output[job]), link.received("ended")) == (OUTPUT_WINDOW_BYTES + 60, [])
    link.send({"type": "ack", "size": 60})
    link.ended(job)


def test_a_flood_delays_another_job_by_one_turn_at_most(host: Host, link: Link) -> None:
    link.acknowledges = False
    flood = link.start(f"head -c {3 * OUTPUT_WINDOW_BYTES} /dev/zero")
    link.read_until(lambda: len(link.output[flood]) >= OUTPUT_WINDOW_BYTES)
    assert link.run("true")[0]["exit_status"] == 0
    quiet = link.start("echo hi")
    wait_until((host.folder(quiet) / "ending").exists)
    link.send({"type": "ack", "size": 2 * MAX_CHUNK_BYTES})
    link.ended(quiet)
    assert link.output[quiet] == b"hi\n"


def test_memory_stays_flat_under_a_flood(link: Link) -> None:
    job = link.start(f"echo $PPID; head -c 40000000 /dev/zero; {FOREVER}")
    [supervisor] = link.processes(job)
    link.read_until(lambda: len(link.output[job]) > 40_000_000)
    assert psutil.Process(link.process.pid).memory_info().rss < 30e6
    assert supervisor.memory_info().rss < 30e6


def test_tiny_writes_are_coalesced(link: Link) -> None:
    began = time.monotonic()
    _, output = link.run("for i in {1..200}; do printf .; sleep 0.001; done")
    assert output == b"." * 200
    assert len(link.received("output")) <= 4 + 20 * (time.monotonic() - began)


def test_coalesced_output_comes_even_if_no_more_follows(link: Link) -> None:
    link.wait_for_text(link.start(f"printf a; sleep 0.02; printf b; {FOREVER}"), b"ab")


def test_output_past_the_quota_kills_the_job(link: Link) -> None:
    ended, output = link.run("trap '' TERM; yes", log_bytes_per_hour=1000)
    assert (ended["ending"], output) == ("over_log_quota", b"y\n" * 500)
    assert "1000 bytes" in ended["message"]


def test_the_quota_holds_to_the_byte_even_for_a_job_that_exits_at_once(link: Link) -> None:
    assert link.run("printf 12345", log_bytes_per_hour=5)[0]["ending"] == "exited"
    assert link.run("printf 123456", log_bytes_per_hour=5)[0]["ending"] == "over_log_quota"


def test_the_quota_starts_over_each_running_hour_unless_exceeded() -> None:
    quota = Quota(4, now=100)
    assert quota.admit(b"abcd", now=3699) == b"abcd"
    assert quota.admit(b"efg", now=3700) == b"efg"
    assert not quota.is_exceeded
    assert quota.admit(b"hi", now=7299) == b"h"
    assert quota.admit(b"j", now=7300) == b""
    assert quota.is_exceeded


def start_on_a_full_disk(link: Link, script: str) -> tuple[str, psutil.Process]:
    """A limit on file size refuses the supervisor's writes as a full disk would, and needs no root."""
    job = link.start(f"echo $PPID; until [ -e go ]; do sleep 0.01; done; {script}")
    [supervisor] = link.processes(job)
    resource.prlimit(supervisor.pid, resource.RLIMIT_FSIZE, (5000, resource.RLIM_INFINITY))
    (link.host.folder(job) / "work" / "go").touch()
    link.read_until(lambda: len(link.output[job]) == 5000)
    return job, supervisor


def test_a_full_disk_holds_the_job_back_and_drops_nothing(link: Link) -> None:
    job, supervisor = start_on_a_full_disk(link, "seq 100000; touch done")
    assert link.is_silent_for(seconds=0.3)
    assert not (link.host.folder(job) / "work" / "done").exists()
    resource.prlimit(supervisor.pid, resource.RLIMIT_FSIZE, UNLIMITED)
    assert link.ended(job)["message"] == ""
    assert list(map(int, link.output[job].split()[1:])) == list(range(1, 100_001))


def test_the_last_output_waits_for_room_after_the_job_has_exited(link: Link) -> None:
    job, supervisor = start_on_a_full_disk(link, "head -c 6000 /dev/zero")
    wait_until(lambda: not supervisor.children())
    resource.prlimit(supervisor.pid, resource.RLIMIT_FSIZE, UNLIMITED)
    assert link.ended(job)["ending"] == "exited"
    assert link.output[job].count(0) == 6000


def test_a_job_held_by_a_full_disk_can_be_stopped_and_says_what_was_dropped(link: Link) -> None:
    job, _ = start_on_a_full_disk(link, "yes")
    link.desire(job, "stop")
    assert link.ended(job)["ending"] == "stopped"
    assert "bytes of output were not saved" in link.ended(job)["message"]
