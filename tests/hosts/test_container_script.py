"""The script that a rented container starts with, on images that lack things."""

import asyncio
import subprocess
from contextlib import closing
from uuid import uuid4

import pytest

from backends.boot import BAD_IMAGE_STATUS, CONTAINER_USER, container_script, why_bad_image
from dstackd.core.encryption import encrypt
from fleets.gateways.grants import grant, imposed_key, revoke
from fleets.link.channel import HostError
from fleets.models import Instance
from fleets.ssh.connection import SshConnection, as_host_error
from fleets.ssh.hosts import Login, Route
from fleets.ssh.keys import read_private_key
from tests.hosts.marks import needs_namespace
from tests.support.container_hosts import STORE
from tests.support.waiting import wait_until

pytestmark = needs_namespace

# It installs the real programs, under the names that its distributions have for them.
PACKAGE_MANAGER = f"""#!/bin/sh
echo "$LD_LIBRARY_PATH${{0##*/}} $*" >>/tmp/calls
for package; do
    case $package in
    openssh*) ln -sf {STORE}/sshd /opt/conda/bin/sshd ;;
    python3) printf '#!/bin/sh\\nexit 1\\n' >/opt/conda/bin/python3; chmod +x /opt/conda/bin/python3 ;;
    python3*) ln -s {STORE}/python3 /opt/conda/bin/python3.11 ;;
    esac
done
"""
INSTALLS = {
    "apt-get": "install -qy --no-install-recommends",
    "microdnf": "install -y",
    "apk": "add",
    "zypper": "-n install",
}


def ssh(lab, container, command, user=CONTAINER_USER):
    options = ["BatchMode=yes", "StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "LogLevel=ERROR"]
    login = ["-F", "/dev/null", "-i", lab.key.path, "-p", "2222", f"{user}@{container.address}"]
    command = ["ssh", *(f"-o{option}" for option in options), *login, command]
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60)


def start_script(lab, container, **options):
    container.start(container_script(lab.key.public, port=2222), **options)
    wait_until(lambda: "listening" in container.log() or container.ending(), what="the script")


@pytest.mark.parametrize("tool", INSTALLS)
def test_an_image_gets_sshd_and_a_python_that_is_new_enough(lab, tool):
    container = lab.container(lacks=("sshd", "python"), programs={tool: PACKAGE_MANAGER})
    (container.root / "root/.ssh").mkdir()
    (container.root / "root/.ssh/authorized_keys").write_text(lab.key.public)
    (container.root / "app/libcrypto.so.3").write_text("of no use to OpenSSH")
    start_script(lab, container, environment={"LD_LIBRARY_PATH": "/app"})

    session = ssh(lab, container, "python3 -c 'import os; print(os.getuid())' && echo $LD_LIBRARY_PATH")
    assert session.stdout == "0\n/app\n", (session, container.log())
    calls = [call for call in (container.root / "tmp/calls").read_text().splitlines() if "update" not in call]
    assert [call.startswith(f"{tool} {INSTALLS[tool]} ") for call in calls] == [True] * 3
    assert "Permission denied" in ssh(lab, container, "true", user="root").stderr


OFFLINE = {"apt-get": "#!/bin/sh\necho 'E: Unable to locate package'; echo; exit 100\n"}
BAD_IMAGES = {
    "lacks sshd and Python 3.8 or later, which could not be installed. It has no package manager.": (
        {"lacks": ("sshd", "python")},
        0,
    ),
    "lacks sshd, which could not be installed. E: Unable to locate package": (
        {"lacks": ("sshd",), "programs": OFFLINE},
        0,
    ),
    "lacks Python 3.8 or later, which could not be installed. E: Unable to locate package": (
        {"lacks": ("python",), "programs": OFFLINE},
        0,
    ),
    "has an sshd that does not start. no libcrypto": (
        {"programs": {"sshd": "#!/bin/sh\necho no libcrypto >&2; exit 127\n"}},
        0,
    ),
    "does not run as root with a writable disk. Use one whose USER is root.": ({}, 1000),
}


def test_an_image_that_cannot_be_mended_says_why_in_its_last_line_also_after_a_restart(lab):
    for cause, (image, uid) in BAD_IMAGES.items():
        container = lab.container(**image)
        for _ in range(2):
            start_script(lab, container, uid=uid)
            status, log = wait_until(container.ending)
            assert (status, why_bad_image(log.splitlines()[-1])) == (BAD_IMAGE_STATUS, f"The image {cause}")


def test_a_gateway_gets_to_one_port_through_a_providers_jump_host_which_is_left_alone(lab):
    def login(address, port, user, key):
        return Login(hostname=address, port=port, user=user, key=read_private_key(key))

    def route_with(key):
        return Route(host=login(container.address, 2222, CONTAINER_USER, key), jump=hop)

    async def greeting(key, port):
        with closing(SshConnection(route_with(key), pins)) as connection, as_host_error():
            reader, _ = await (await connection.open()).open_connection("localhost", port)
            pins.update(connection.host_keys)
            return await reader.readexactly(4)

    jump, container, replica_id = lab.jump_host(key_type="ed25519"), lab.container("private"), uuid4()
    hop, pins = login(jump.address, jump.port, jump.user, jump.key.private), {}
    start_script(lab, container)
    assert asyncio.run(greeting(lab.key.private, 2222)) == b"SSH-"
    route = encrypt(route_with(lab.key.private).model_dump_json())
    instance = Instance(requisition={}, encrypted_route=route, host_keys=pins)
    key = imposed_key(instance)
    hops = grant(instance, replica_id, key, 2222)
    assert ([it["hostname"] for it in hops], jump.files()) == ([jump.address, container.address], [])

    assert asyncio.run(greeting(key, 2222)) == b"SSH-"
    with pytest.raises(HostError, match="The request was refused"):
        asyncio.run(greeting(key, 80))
    revoke(instance, replica_id)
    with pytest.raises(HostError, match="did not accept the key"):
        asyncio.run(greeting(key, 2222))
