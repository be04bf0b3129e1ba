"""Cloud disks for a lab's hosts. Each is an image file, which a host sees as a block device.

sudo, blkid, mkfs and mount are the real ones, inside the host's own mount namespace. So this needs
`scripts/in-namespace`, and nothing has to be installed on a host beforehand.
"""

import os
import subprocess
from itertools import takewhile
from pathlib import Path

from tests.support.machines import SYSTEM_PATH, in_namespace

SIZE_MIB = 16

# /dev is this machine's own until it is covered, and a host must neither add to it nor see its disks.
_PREPARE = """
if ! [ /dev -ef /run/dev ]; then
    mkdir -p /run/dev
    mount -t tmpfs -o mode=755 dev /run/dev
    cd /dev
    cp -a null zero full random urandom tty ptmx fd stdin stdout stderr /run/dev
    mkdir /run/dev/pts
    mount --bind pts /run/dev/pts
    mount --rbind /run/dev /dev
    printf 'Defaults !fqdn, !syslog\\n%s ALL=(ALL) NOPASSWD:ALL\\n' "$1" >/run/sudoers
    chmod 440 /run/sudoers
    mount --bind /run/sudoers /etc/sudoers
fi
"""

_loops = {}  # By image: the name of its loop device, and the descriptor that keeps that alive.


def image_of(host, disk_id):
    """All hosts of a lab share it. It is blank at first."""
    image = host.folder.parent / "disks" / disk_id
    if not image.exists():
        image.parent.mkdir(exist_ok=True)
        with image.open("wb") as file:
            file.truncate(SIZE_MIB << 20)
    return image


def plug(host, disk_id, path):
    """Have the disk show up as `path`, which is under /dev. A reboot unplugs it."""
    assert path.startswith("/dev/"), path
    name = _loop_for(image_of(host, disk_id))
    lines = [_PREPARE, f'rm -f /dev/{name} /dev/{name}p* "$2"', 'mkdir -p "${2%/*}"']
    for number in Path("/sys/class/block", name).glob("**/dev"):
        node = number.parent.name
        lines.append(f"mknod -m 600 /dev/{node} b {number.read_text().strip().replace(':', ' ')}")
        lines.append(f'ln -sf /dev/{node} "$2{node.removeprefix(name).replace("p", "-part")}"')
    as_root(host, "sh", "-ec", "\n".join(lines), "plug", host.user, path)


def unplug(host, disk_id, path):
    name, fd = _loops.pop(image_of(host, disk_id))
    if host.machine.is_on():
        script = f'! [ /dev -ef /run/dev ] || rm -f /dev/{name} /dev/{name}p* "$1" "$1"-part*'
        as_root(host, "sh", "-ec", script, "unplug", path)
    os.fsync(fd)
    os.close(fd)


def mounted(host):
    """Where the host has a disk mounted."""
    table = [line.split() for line in host.run("cat", "/proc/self/mounts").splitlines()]
    return [point for source, point, *_ in table if source.startswith("/dev/loop")]


def as_root(host, *command):
    assert in_namespace(), "Disks need root and scripts/in-namespace."
    enter = takewhile(lambda word: word != "setpriv", host.machine.as_user([]))
    return run_tool(*enter, *command)


def run_tool(*command):
    return subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True, env={"PATH": SYSTEM_PATH})


def _loop_for(image):
    if image not in _loops:
        device = run_tool("losetup", "--find", "--show", "--partscan", image).strip()
        _loops[image] = Path(device).name, os.open(device, os.O_RDONLY)
        run_tool("losetup", "--detach", device)  # It is open, so it goes once nobody uses it any more.
        # Some kernels read no partition table themselves. It fails on a disk that has none.
        subprocess.run(["partx", "--update", device], capture_output=True, env={"PATH": SYSTEM_PATH})
    return _loops[image][0]
