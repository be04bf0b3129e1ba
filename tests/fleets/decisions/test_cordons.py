import errno
import os

import pytest

from fleets.agent.supervisor import failed_to_prepare
from fleets.decisions.cordons import is_hosts_fault, why_spared

START = "Cannot start the container: "
FAULTS = {
    failed_to_prepare(OSError(errno.EROFS, os.strerror(errno.EROFS))).message: True,
    "Cannot give the job the device /dev/kfd: No such file or directory.": True,
    "Cannot clone the repo: the host has no `git`. Install it there.": True,
    "Cannot pull the image 'torch': write /var/lib/docker/tmp/x: no space left on device.": True,
    f"{START}cannot reach the Docker engine at /run/docker.sock: Connection refused.": True,
    f'{START}could not select device driver "" with capabilities: [[gpu]].': True,
    f"{START}nvidia-container-cli: initialization error: nvml error: driver not loaded.": True,
    f"{START}nvidia-container-cli: requirement error: unsatisfied condition: cuda>=13.0.": False,
    f'{START}exec: "trian": executable file not found in $PATH.': False,
    f'{START}exec: "input/output error": executable file not found in $PATH.': False,
    "Cannot pull the image 'tocrh': manifest unknown.": False,
    "Cannot pull the image 'torch': the Docker engine has stalled.": False,  # So does a registry.
    "The image has no such `user` or group: 'ann'.": False,
}


@pytest.mark.parametrize(("message", "expected"), FAULTS.items())
def test_only_a_hosts_own_faults_count(message, expected):
    assert is_hosts_fault("no_container", message) is expected
    assert not is_hosts_fault("exited", message)


@pytest.mark.parametrize(("hosts", "most"), [(1, 0), (2, 1), (4, 1), (5, 2), (100, 25)])
def test_a_cause_that_all_hosts_share_cordons_a_quarter_at_most(hosts, most):
    spared = (n for n in range(hosts) if why_spared(hosts=hosts, cordoned=n, usable_others=hosts - n - 1))
    assert next(spared) == most
