"""The real agent formats and mounts disks on a host through the real sudo. Docker is the stand-in."""

import json
import os
import struct
from contextlib import ExitStack
from itertools import count
from random import Random
from uuid import uuid4

import pytest

from fleets.link.bundle import agent_bundle
from tests.fleets.agent import driver
from tests.fleets.agent.docker.driver import CONTAINER, Docker
from tests.hosts.marks import needs_namespace
from tests.support.disks import as_root, image_of, mounted, plug, run_tool, unplug
from tests.support.lab import Lab
from tests.support.waiting import wait_until

pytestmark = [needs_namespace, pytest.mark.xdist_group("volume_mounts")]

MIB = 1 << 20
EPOCHS = count(1, 10_000)  # The tests share hosts, and each must outrank those before it.
HOLD = "echo ready; until [ -e /data/release ]; do sleep 0.05; done"


class AgentOnHost(driver.Host):
    """Runs the agent as the user of a lab's host."""

    def __init__(self, host):
        super().__init__(host.home)
        self.lab_host = host

    def connect(self):
        self.bundle.write_bytes(agent_bundle().content)
        machine, environment = self.lab_host.machine, self.lab_host.environment
        variables = [f"{name}={value}" for name, value in environment.items()]
        agent = ["python3", "-I", "-S", machine.inside(self.bundle), machine.inside(self.state_dir)]
        self._links.append(driver.Link(self, machine.as_user(["env", "-i", "-C/", *variables, *agent]), {}))
        return self._links[-1]


class Node(Docker):
    def __init__(self, host):
        super().__init__(AgentOnHost(host), host.engine)
        self.lab_host = host

    def start(self, script="true", *, disk, targets=("/data",), user=None, is_new=True, wait=20, **fields):
        container = CONTAINER | {
            "user": user,
            "volumes": [{"source": disk.id, "target": target} for target in targets],
        }
        device = {"paths": ["/dev/absent", f"{disk.path}*"], "wait_seconds": wait, "is_new": is_new}
        fields = {"container": container, "devices": {disk.id: device}} | fields
        return self.link.start(argv=["/bin/sh", "-c", script], **fields)

    def containers(self):
        return self.engine.containers()

    def mount_points(self):
        return list((self.lab_host.folder / "run/dstackd-volumes").glob("*"))


class Disk:
    def __init__(self, host):
        self.id, self.host = str(uuid4()), None
        self.path, self.image = f"/dev/disk/by-id/test-{self.id}", image_of(host, self.id)

    def plug(self, node):
        self.unplug()
        plug(node.lab_host, self.id, self.path)
        self.host = node.lab_host
        return self

    def unplug(self):
        if self.host:
            unplug(self.host, self.id, self.path)
        self.host = None

    def write(self, offset, data):
        with self.image.open("r+b") as file:
            os.pwrite(file.fileno(), data, offset)

    def format(self, *options, start_mib=0, size_mib=4):
        run_tool("mkfs.ext4", "-qF", *options, "-E", f"offset={start_mib * MIB}", self.image, f"{size_mib}m")

    def partition(self, *, formatted, content=None):
        """An MBR with two partitions of 4 MiB."""
        entries = (struct.pack("<4xB3xII", 0x83, start * 2048, 4 * 2048) for start in (1, 5))
        self.write(446, b"".join(entries).ljust(64, b"\0") + b"\x55\xaa")
        for number in formatted:
            self.format(*(["-d", content] if content else []), start_mib=(1, 5)[number])


@pytest.fixture(scope="module")
def hosts():
    with Lab() as lab:
        yield lab.hosts(2, engine=True)


@pytest.fixture
def nodes(hosts):
    with ExitStack() as stack:
        nodes = [Node(host) for host in hosts]
        for node in nodes:
            node.host.epoch = next(EPOCHS)
            stack.callback(node.host.clean_up)
        yield nodes
        for node in nodes:
            if "link" in vars(node):
                node.release_all()
                assert (mounted(node.lab_host), node.mount_points()) == ([], [])


@pytest.fixture
def node(nodes):
    return nodes[0]


@pytest.fixture
def disk(hosts):
    disk = Disk(hosts[0])
    yield disk
    disk.unplug()


@pytest.fixture
def replace_tool(node):
    """Puts a script in front of one of the host's programs."""
    with ExitStack() as stack:

        def replace(name, script):
            node.lab_host.add_program(name, f"#!/bin/sh\n{script}\n")
            stack.callback((node.lab_host.folder / "bin" / name).unlink)

        yield replace


def test_what_a_job_writes_is_there_on_the_next_host(nodes, disk):
    first, second = nodes
    disk.write(0, Random(0).randbytes(MIB))  # As a new disk reads if it is encrypted.

    output = first.output("echo kept >/data/file; id -u", disk=disk.plug(first), user="1234")

    assert output == "1234\n"
    assert (mounted(first.lab_host), first.mount_points()) == ([], [])
    assert run_tool("debugfs", "-R", "cat file", disk.image) == "kept\n"
    both = second.output("cat /a/file /b/file", disk=disk.plug(second), targets=["/a", "/b"])
    assert both.split() == ["kept", "kept"]


def test_jobs_share_a_disk_that_shows_up_late_and_it_stays_for_the_last(node, disk, replace_tool):
    replace_tool("mkfs.ext4", 'echo once >>/tmp/formatted; sleep 0.5; exec /usr/sbin/mkfs.ext4 "$@"')
    holder = node.start(f"echo one >/data/one; {HOLD}; cat /data/two", disk=disk)
    passer = node.start("until [ -e /data/one ]; do sleep 0.05; done; echo two >/data/two", disk=disk)
    wait_until(
        lambda: all((node.host.folder(job) / "claim").exists() for job in (holder, passer)), what="both"
    )
    disk.plug(node)

    assert node.link.ended(passer)["exit_status"] == 0
    (point,) = mounted(node.lab_host)
    assert not point.startswith("/home")
    assert (node.lab_host.tmp / "formatted").read_text() == "once\n"
    node.link.wait_for_text(holder, b"ready")
    node.link.hang_up()
    node.lab_host.run("touch", f"{point}/release")
    wait_until(lambda: not mounted(node.lab_host), what="the supervisor to unmount it with no agent there")
    node.reconnect()
    node.link.wait_for_text(holder, b"two")


def test_a_registered_disk_is_formatted_if_it_is_all_zeros(node, disk):
    assert node.output(
        "ls /data >/data/list; cat /data/list", disk=disk.plug(node), is_new=False
    ).split() == [
        "list",
        "lost+found",
    ]


def test_the_one_file_system_among_partitions_is_mounted_as_it_is(node, disk, tmp_path):
    (tmp_path / "file").write_text("theirs\n")
    disk.partition(formatted=[1], content=tmp_path)

    assert node.output("cat /data/file; stat -c %a /data", disk=disk.plug(node)).split() == ["theirs", "755"]


def damaged(disk):
    disk.format()
    disk.write(1024, bytes(1024))


def ambiguous(disk):
    disk.format(size_mib=16)
    disk.write(65536 + 64, b"_BHRfS_M")


def unmountable(disk):
    disk.format(size_mib=32)
    os.truncate(disk.image, 16 * MIB)


UNUSABLE = {
    "unknown data at the very end": (lambda disk: disk.write(16 * MIB - 1, b"x"), False, "holds data but no"),
    "a lost superblock": (damaged, False, "holds data but no known file system"),
    "no file system": (lambda disk: run_tool("mkswap", "-q", disk.image), True, "its disk holds swap"),
    "empty partitions": (lambda disk: disk.partition(formatted=[]), True, "partitions with 0 file systems"),
    "two file systems": (lambda disk: disk.partition(formatted=[0, 1]), True, "with 2 file systems"),
    "signatures that disagree": (ambiguous, True, "blkid fails with status 8"),
    "too little to read": (lambda disk: os.truncate(disk.image, 4096), True, "only 4096 bytes"),
    "a file system that is cut short": (unmountable, True, "mount fails with status 32"),
}


@pytest.mark.parametrize(("prepare", "is_new", "cause"), UNUSABLE.values(), ids=UNUSABLE.keys())
def test_a_disk_that_cannot_be_used_is_left_as_it_is(node, disk, prepare, is_new, cause):
    prepare(disk)
    before = disk.image.read_bytes()

    message = node.failure("volume_error", disk=disk.plug(node), is_new=is_new)

    assert message.startswith("Cannot mount the volume at '/data': ")
    assert cause in message
    disk.unplug()
    assert disk.image.read_bytes() == before


def test_a_complaint_from_blkid_is_not_taken_for_a_blank_disk(node, disk, replace_tool):
    replace_tool("blkid", "echo 'error: Input/output error' >&2; exit 2")

    assert "Input/output error" in node.failure("volume_error", disk=disk.plug(node))
    assert not any(disk.image.read_bytes()[:MIB])


def test_a_job_that_waits_for_its_disk_gives_up_or_can_be_stopped(node, disk):
    assert f"has not shown up as /dev/absent or {disk.path}*" in node.failure(
        "volume_error", disk=disk, wait=0
    )

    job = node.start(disk=disk, wait=600)
    node.link.desire(job, "stop")
    assert node.link.ended(job)["ending"] == "stopped"


def test_a_container_that_cannot_start_leaves_no_mount(node, disk):
    node.failure("no_container", disk=disk.plug(node), user="nobody-by-this-name")

    assert mounted(node.lab_host) == []


def test_an_open_file_on_the_host_does_not_keep_a_job_from_ending(node, disk):
    job = node.hold(HOLD, disk=disk.plug(node))
    (point,) = mounted(node.lab_host)
    script = "cd $0; setsid --fork sleep 599 >/dev/null; touch release"
    node.lab_host.run("sh", "-c", script, point)
    try:
        ended = node.link.ended(job)
        assert (ended["ending"], ended["message"], mounted(node.lab_host)) == ("exited", "", [])
    finally:
        for process in node.lab_host.select(lambda process: process.cmdline() == ["sleep", "599"]):
            process.kill()


def test_a_job_whose_writes_cannot_be_flushed_is_not_done(node, disk, replace_tool):
    replace_tool("umount", '[ "$1" = --lazy ] && exec /usr/bin/umount "$@"')
    replace_tool("sync", "echo 'sync: Input/output error' >&2; exit 1")

    ended, _ = node.run(disk=disk.plug(node))

    assert (ended["ending"], ended["exit_status"]) == ("volume_error", 0)
    assert "writes may be lost: sync fails with status 1" in ended["message"]


def test_a_killed_supervisor_leaves_no_mount_and_retirement_no_less_data(node, disk):
    job = node.hold(f"echo kept >/data/file; {HOLD}", disk=disk.plug(node))
    claim = json.loads((node.host.folder(job) / "claim").read_text())
    as_root(node.lab_host, "sh", "-c", f"kill -KILL {claim['supervisor_pid']}")

    assert node.link.ended(job)["ending"] == "lost"
    assert mounted(node.lab_host) == []

    node.hold(HOLD, disk=disk)
    node.link.send({"type": "retire", "epoch": node.host.epoch, "generation": 10**6})
    node.link.wait_for("retired")
    assert (node.host.state_dir.exists(), mounted(node.lab_host)) == (False, [])
    assert run_tool("debugfs", "-R", "cat file", disk.image) == "kept\n"
    node.host.allocations.clear()
    node.reconnect()


def test_the_data_outlives_a_reboot(node, disk):
    job = node.hold(f"echo kept >/data/file; {HOLD}", disk=disk.plug(node))

    node.lab_host.reboot()
    disk.plug(node)
    node.reconnect()

    assert node.link.ended(job)["ending"] == "lost"
    assert node.output("cat /data/file", disk=disk) == "kept\n"
