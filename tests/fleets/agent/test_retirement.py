import signal
from pathlib import Path

import pytest

from tests.support.waiting import freeze

from .driver import FOREVER, PATIENCE_SECONDS, Host, Link, is_gone, workload


@pytest.fixture
def host(host: Host, tmp_path: Path) -> Host:
    host.state_dir = tmp_path / ".dstackd" / "state"
    return host


def order(link: Link, **stamp: int) -> None:
    link.host.generation += 1
    link.send({"type": "retire", "epoch": link.host.epoch, "generation": link.host.generation} | stamp)


def retire(link: Link) -> None:
    order(link)
    link.wait_for("retired")
    assert link.process.wait(PATIENCE_SECONDS) == 0


def test_retiring_leaves_no_process_and_no_file(host: Host, link: Link) -> None:
    [process] = link.processes(link.start(f"mkdir -p a/b; chmod 0 a; trap '' TERM; echo $$; {FOREVER}"))
    retire(link)
    assert is_gone(process)
    assert not host.state_dir.parent.exists()


def test_retiring_needs_no_sync_to_find_an_earlier_agent_s_workloads(host: Host, link: Link) -> None:
    [process] = link.processes(link.start(f"echo $$; {FOREVER}"))
    link.hang_up()
    retire(host.connect())
    assert is_gone(process)
    assert not host.state_dir.exists()


@pytest.mark.parametrize("folder", [".", "bundles"])
def test_retiring_removes_a_bundle_inside_the_state_directory(host: Host, folder: str) -> None:
    host.bundle = host.state_dir / folder / host.bundle.name
    host.bundle.parent.mkdir(parents=True)
    retire(host.connect())
    assert not host.state_dir.exists()


def test_retiring_spares_what_is_beside_the_directory_or_linked_from_it(host: Host, link: Link) -> None:
    kept = host.state_dir.parent / "other" / "kept"
    kept.parent.mkdir()
    kept.touch()
    (host.state_dir / "link").symlink_to(kept.parent)
    retire(link)
    assert kept.exists()
    assert not host.state_dir.exists()


def test_retiring_ends_although_a_mount_cannot_be_removed(host: Host, tmp_path: Path) -> None:
    data, mount = tmp_path / "data", host.state_dir / "cache" / "data"
    mount.mkdir(parents=True)
    data.mkdir()
    (data / "kept").touch()
    retire(host.connect(wrapper=["unshare", "-rm", "sh", "-c", f'mount -B {data} {mount} && exec "$@"', "-"]))
    assert (data / "kept").exists()


def test_an_older_order_to_retire_is_refused_and_does_no_harm(host: Host) -> None:
    host.epoch = 5
    old, new = host.connect(), host.connect()
    [process] = new.processes(new.start(f"echo $$; {FOREVER}"))
    order(old, epoch=4)
    old.wait_for("superseded")
    assert not is_gone(process)


def test_an_earlier_agent_does_not_bring_the_directory_back(host: Host, link: Link) -> None:
    retire(host.connect())
    link.start(FOREVER)
    link.wait_for("superseded")
    assert not host.state_dir.parent.exists()


def test_a_sync_after_the_order_starts_nothing(host: Host, link: Link) -> None:
    host.assign(workload(FOREVER))
    freeze(link.process.pid)  # So that it reads both at once.
    order(link)
    link.sync()
    link.process.send_signal(signal.SIGCONT)
    link.wait_for("retired")
    assert not link.received("started")


def test_a_retired_host_can_join_again(host: Host, link: Link) -> None:
    retire(link)
    assert host.connect().run("echo hi")[1] == b"hi\n"
