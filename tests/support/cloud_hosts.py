"""Makes a stand-in cloud's machines real: each is a lab's host that has run the launch's boot script."""

import re

from tests.support import disks
from tests.support.clouds import publish_catalogue

# The script runs as the host's user, who could change nothing but the home folder. These say that it did.
_AS_ON_A_GPU_IMAGE = dict.fromkeys(("docker", "usermod", "systemctl", "tee"), "#!/bin/sh\n")


class LabHosts:
    def __init__(self, lab):
        self.lab, self.by_id = lab, {}

    def boot(self, vm):
        (user,) = re.findall(r"^user=(\w+)$", vm.boot_script, re.MULTILINE)
        host = self.lab.host(user=user, key_type="ed25519", engine=True, programs=_AS_ON_A_GPU_IMAGE)
        host.run("sh", "-c", vm.boot_script)
        self.by_id[vm.id] = host
        return host.address

    def halt(self, vm):
        self.by_id[vm.id].machine.halt(silently=False)

    def plug(self, vm, disk_id, path):
        disks.plug(self.by_id[vm.id], disk_id, path)

    def unplug(self, vm, disk_id, path):
        disks.unplug(self.by_id[vm.id], disk_id, path)


def point_at(deployment, *clouds):
    """Before the deployment starts."""
    for cloud in clouds:
        publish_catalogue(deployment.folder / "catalogue", cloud.TYPE, cloud.catalogue())
        deployment.environment |= cloud.environment
    return deployment
