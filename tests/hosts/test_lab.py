"""The test hosts do what the other tests count on, as OpenSSH's own client sees it."""

import subprocess

import pytest

from tests.hosts.marks import needs_namespace
from tests.support.machines import Network
from tests.support.waiting import wait_until

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


def ssh_command(host):
    options = ["-F", "none", "-oBatchMode=yes", "-oConnectTimeout=60", "-oIdentitiesOnly=yes"]
    options += ["-oStrictHostKeyChecking=accept-new", f"-oUserKnownHostsFile={host.folder}/known_hosts"]
    return ["ssh", *options, "-i", str(host.key.path), "-p", str(host.port), f"{host.user}@{host.address}"]


def ssh(host, command, *options):
    """The output, or None if the command could not be run."""
    program, *arguments = ssh_command(host)
    process = subprocess.run([program, *options, *arguments, command], capture_output=True, text=True)
    return process.stdout.strip() if process.returncode == 0 else None


def test_a_host_has_its_own_home_programs_and_engine_address(lab):
    host = lab.host(profile="echo noise", programs={"probe": "#!/bin/sh\necho found"})

    output = ssh(host, "probe; touch ~/mark; echo $DOCKER_HOST; command -v python3")

    engine = f"unix://{host.machine.inside(host.docker_socket)}"
    assert output.split() == ["noise", "found", engine, "/usr/bin/python3"]
    assert host.files() == [host.home / "mark"]
    assert ssh(lab.host(python=False), "command -v python3 || echo none") == "none"


@needs_namespace
def test_a_reboot_keeps_the_disk_and_restarts_only_daemons(lab):
    host = lab.host(disk_mib=1)
    host.start_daemon("sleep", "1001")
    before = ssh(host, f"touch mark; setsid -f sleep 1002 >&- 2>&-; {BOOT_ID}")

    host.reboot()

    wait_until(lambda: host.commands() == ["sleep 1001"])
    assert ssh(host, BOOT_ID) not in (None, before)
    assert host.run("sh", "-c", "ls; id -u").split() == ["mark", "2000"]


@needs_namespace
@pytest.mark.parametrize(
    ("fault", "repair"), [("cut_off", "restore"), ("freeze", "thaw"), ("power_off", "power_on")]
)
def test_a_host_is_silent_until_it_is_repaired(lab, fault, repair):
    host = lab.host()
    getattr(host, fault)()
    assert ssh(host, "echo up", "-oConnectTimeout=1") is None
    getattr(host, repair)()
    wait_until(lambda: ssh(host, "echo up", "-oConnectTimeout=5"))


@needs_namespace
def test_a_host_behind_a_jump_host_has_no_other_way_in(lab):
    host = lab.host(jump=lab.jump_host())
    proxy = " ".join([*ssh_command(host.jump), "-W", "%h:%p"])

    assert ssh(host, "echo up") is None
    assert ssh(host, "echo up", f"-oProxyCommand={proxy}") == "up"


def test_a_replaced_host_key_is_served(lab):
    host = lab.host()
    assert ssh(host, "echo up")
    host.replace_host_key()
    assert ssh(host, "echo up") is None


def test_no_bridge_is_made_outside_the_wrapper(monkeypatch):
    monkeypatch.delenv("DSTACKD_TEST_NAMESPACE", raising=False)
    with pytest.raises(RuntimeError, match="in-namespace"):
        Network(routed=True)
