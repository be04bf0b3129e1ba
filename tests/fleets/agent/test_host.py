import os
import stat
from pathlib import Path

import psutil

from .driver import Host, Link

NETWORK = """
ip link set lo up
for name in first second; do ip link add $name type veth peer name $name-peer; ip link set $name up; done
ip address add 10.1.0.1/24 dev first
ip address add fd01::1/64 dev first nodad
ip address add fe80::1/64 dev first nodad
ip address add fd02::1/64 dev second nodad
ip address add 10.2.0.1/24 dev second
ip route add default dev first metric 200
ip route add default dev second metric 100
PATH=/nonexistent exec "$@"
"""


def test_hello_comes_first_and_describes_the_host(link: Link) -> None:
    facts = link.hello["host"]
    assert (link.hello["type"], link.hello["epoch"]) == ("hello", 0)
    assert facts["arch"] in ("x86", "arm")
    assert facts["memory_mib"] == psutil.virtual_memory().total >> 20
    assert 0 < facts["disk_mib"] <= psutil.disk_usage(str(link.host.state_dir)).total >> 20
    assert facts["boot_id"] == Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    assert facts["runs_containers"] is False


def test_only_usable_cpus_count(host: Host) -> None:
    link = host.connect(wrapper=["taskset", "-c", str(max(os.sched_getaffinity(0)))])
    assert link.hello["host"]["cpus"] == 1


def test_addresses_begin_with_the_default_route_s_and_leave_out_local_ones(host: Host) -> None:
    link = host.connect(wrapper=["unshare", "-rn", "sh", "-ec", NETWORK, "-"])
    assert link.hello["host"]["addresses"] == ["10.2.0.1", "fd02::1", "10.1.0.1", "fd01::1"]


def test_the_state_directory_is_private(link: Link) -> None:
    assert stat.S_IMODE(link.host.state_dir.stat().st_mode) == 0o700


def test_the_state_directory_may_be_longer_than_a_socket_address(host: Host) -> None:
    host.state_dir /= "long" * 50
    assert host.connect().run("echo hi")[1] == b"hi\n"
