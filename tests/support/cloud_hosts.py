"""Makes a stand-in cloud's machines real: each is a lab's host or container, with the launch's script."""

import re

from tests.support import disks
from tests.support.clouds import publish_catalogue

BARE_IMAGE = "lab/bare"  # It has neither sshd nor Python, and no package manager.
# The script runs as the host's user, who could change nothing but the home folder. These say that it did.
_AS_ON_A_GPU_IMAGE = dict.fromkeys(("docker", "usermod", "systemctl", "tee"), "#!/bin/sh\n")


class LabHosts:
    def __init__(self, lab):
        self.lab, self.by_id = lab, {}

    def boot(self, vm):
        if vm.image is not None:
            return self._start_container(vm)
        (user,) = re.findall(r"^user=(\w+)$", vm.boot_script, re.MULTILINE)
        host = self.lab.host(user=user, key_type="ed25519", engine=True, programs=_AS_ON_A_GPU_IMAGE)
        host.run("sh", "-c", vm.boot_script)
        self.by_id[vm.id] = host
        return host.address

    def halt(self, vm):
        host = self.by_id[vm.id]
        (host if vm.image else host.machine).halt(silently=False)

    def ending(self, vm):
        return self.by_id[vm.id].ending() if vm.id in self.by_id else None

    def plug(self, vm, disk_id, path):
        disks.plug(self.by_id[vm.id], disk_id, path)

    def unplug(self, vm, disk_id, path):
        disks.unplug(self.by_id[vm.id], disk_id, path)

    def _start_container(self, vm):
        volumes = {path: self.lab.folder / f"volume-{disk_id}" for disk_id, path in vm.volumes.items()}
        for folder in volumes.values():
            folder.mkdir(exist_ok=True)
        lacks = ("sshd", "python") if vm.image == BARE_IMAGE else ()
        container = self.by_id[vm.id] = self.lab.container(vm.network, lacks=lacks, volumes=volumes)
        container.start(vm.boot_script, vm.environment)
        return container.address


def point_at(deployment, *clouds):
    """Before the deployment starts."""
    for cloud in clouds:
        if lines := cloud.catalogue():
            publish_catalogue(deployment.folder / "catalogue", cloud.TYPE, lines)
        deployment.environment |= cloud.environment
    return deployment
