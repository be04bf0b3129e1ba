"""The boot script, with programs that only note their calls in place of all that change a machine."""

import shutil
import subprocess

import pytest

from backends.boot import MAX_CONTAINER_SCRIPT, boot_script, container_script
from dstackd.core.ssh_keys import generate_key_pair

KEY = "ssh-ed25519 AAAA it's $(mine)"
HARMLESS = ("cut", "grep", "mkdir")
NOTED = ("id", "chown", "tee", "curl", "useradd", "usermod", "systemctl", "python3")


def boot(folder, *programs, **options):
    (folder / "bin").mkdir(exist_ok=True)
    scripts = {name: f'echo "{name} $*" >>"$HOME/calls"' for name in (*NOTED, *programs)}
    scripts |= {name: f'exec {shutil.which(name)} "$@"' for name in HARMLESS}
    scripts |= {"getent": 'echo "ubuntu:x:1:1::$HOME:/bin/sh"'}
    for name, script in scripts.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / "bin" / name).chmod(0o755)
    environment = {"PATH": str(folder / "bin"), "HOME": str(folder)}
    subprocess.run(
        ["/bin/sh", "-c", boot_script("ubuntu", KEY, **options)], env=environment, check=True, timeout=30
    )
    return (folder / "calls").read_text().splitlines()


@pytest.mark.parametrize(
    ("programs", "installed"),
    [
        (["apt-get", "docker"], []),
        (["apt-get"], ["docker.io"]),
        (["dnf"], ["docker"]),
        (["apt-get", "nvidia-smi"], ["docker.io", "nvidia-container-toolkit"]),
        (["dnf", "docker", "nvidia-smi", "nvidia-container-runtime-hook"], []),
    ],
)
def test_it_installs_only_what_the_image_lacks_and_lets_the_server_in_last(tmp_path, programs, installed):
    calls = boot(tmp_path, *programs)
    assert [call.split()[-1] for call in calls if " install " in call] == installed
    assert [call.split()[0] for call in calls[-2:]] == ["usermod", "chown"]


def test_a_second_boot_adds_no_second_key_and_keeps_the_others(tmp_path):
    keys = tmp_path / ".ssh/authorized_keys"
    keys.parent.mkdir()
    keys.write_text("another key, with no end of line")
    for _ in range(2):
        calls = boot(tmp_path, "apt-get", needs_docker=False)
    assert keys.read_text().splitlines() == ["another key, with no end of line", KEY]
    assert "tee /etc/ssh/sshd_config.d/dstackd.conf" in calls
    assert not any("docker" in call for call in calls)


def test_a_containers_script_is_as_short_as_the_providers_are_told():
    hidden = ["A_PROVIDERS_OWN_KEY"] * 3
    script = container_script(generate_key_pair("dstackd").public, port=10122, hidden=hidden)
    assert len(script) <= MAX_CONTAINER_SCRIPT
