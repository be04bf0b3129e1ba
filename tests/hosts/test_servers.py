"""Jobs on SSH hosts outlive the server's own processes."""

import shutil
from collections import Counter

from tests.hosts.marks import hasty
from tests.support.clients import REPOSITORY
from tests.support.fleets import SshFleet
from tests.support.waiting import wait_until

pytestmark = hasty


def bundles(host):
    return {path.name for path in host.files() if path.suffix == ".pyz"}


def test_the_agent_upgrades_under_a_running_job(deploy, lab, tmp_path):
    server, host = deploy("embedded"), lab.host()
    fleet = SshFleet(server.api)
    fleet.start(host)
    run, old = fleet.hold(), bundles(host)
    shutil.copytree(REPOSITORY / "fleets", tmp_path / "fleets")
    with (tmp_path / "fleets/agent/main.py").open("a") as source:
        source.write("\n# The next release.\n")

    server.kill()
    server.environment["PYTHONPATH"] = str(tmp_path)
    server.start()

    [new] = wait_until(lambda: bundles(host) - old)
    wait_until(lambda: any(new in command for command in host.commands()))
    fleet.release(run, host)
    assert fleet.run("echo upgraded") == "upgraded\n"
    wait_until(lambda: bundles(host) == {new}, what="the old agent to be removed")


def test_two_workers_share_the_hosts_and_one_takes_over_from_the_other(deploy, postgres, lab):
    server, hosts = deploy("production"), lab.hosts(4)
    fleet, url = SshFleet(server.api), server.environment["DSTACKD_DATABASE_URL"]

    def shares():
        return sorted(Counter(postgres.query("SELECT link_id FROM fleets_instance", url=url)).values())

    fleet.start(*hosts)
    runs = [fleet.hold(instances=[f"rack-{number}"]) for number in range(4)]
    wait_until(lambda: shares() == [2, 2], what="the workers to share the hosts")

    server.kill("worker-1")

    wait_until(lambda: shares() == [4], what="one worker to hold every host")
    for run, host in zip(runs, hosts, strict=True):
        fleet.release(run, host)
