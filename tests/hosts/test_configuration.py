"""Each field of an SSH fleet has its effect on real hosts."""

import os
import platform
import shutil

import psutil
import pytest

from tests.hosts.checks import logins, wait_until_clean
from tests.hosts.marks import apart, needs_namespace
from tests.support.api import latest
from tests.support.fleets import SshFleet
from tests.support.keys import KEY_TYPES
from tests.support.ports import free_port
from tests.support.waiting import wait_until

pytestmark = apart


def internal_ip(fleet, **fields):
    return latest(fleet.api.wait(fleet.submit(**fields)))["job_provisioning_data"]["internal_ip"]


def test_a_job_runs_as_the_user_beside_the_agents_folder(fleet, lab):
    host = lab.host()
    [instance] = fleet.start(host)

    assert fleet.run("id -un").split() == [host.user]
    assert [path.name for path in (host.home / ".dstackd-agent").iterdir()] == [instance["id"]]


def test_the_port_is_used_again_on_reconnection(fleet, lab):
    host = lab.host(port=free_port())
    fleet.start(host)
    before = logins(host)

    host.drop_connections()

    assert fleet.run("echo again") == "again\n"
    assert logins(host) > before


def test_every_type_of_key_logs_in(fleet, lab):
    instances = fleet.start(*[lab.host(key_type=key_type) for key_type in KEY_TYPES])

    assert len(instances) == len(KEY_TYPES)


def test_a_hosts_own_fields_override_the_fleets(fleet, lab):
    host = lab.host(port=free_port(), key_type="ecdsa")
    shared = {"user": "nobody-here", "port": free_port(), **lab.key.fields()}

    [instance] = fleet.start(host.entry(blocks=1), ssh_config=shared, blocks=2)

    assert instance["total_blocks"] == 1


def test_hosts_are_reached_through_the_fleets_jump_host(fleet, lab):
    jump = lab.jump_host(port=free_port(), key_type="ecdsa")
    entries = [host.entry(proxy_jump=None) for host in lab.hosts(2, jump=jump)]
    fleet.start(*entries, ssh_config={"proxy_jump": jump.entry()})

    jump.drop_connections()

    assert fleet.run("echo through") == "through\n"
    assert jump.files() == []


@needs_namespace
def test_network_picks_the_internal_address(fleet, lab):
    host = lab.host(second_network=True)
    fleet.start(host, ssh_config={"network": str(lab.second_network.range)})

    assert internal_ip(fleet) == host.addresses[1]


@needs_namespace
def test_internal_ip_names_the_internal_address(fleet, lab):
    host = lab.host(second_network=True)
    fleet.start(host.entry(internal_ip=host.addresses[1]))

    assert internal_ip(fleet) == host.addresses[1]


@needs_namespace
def test_a_host_outside_the_network_is_not_set_up(fleet, lab):
    fleet.apply(lab.host(), ssh_config={"network": str(lab.second_network.range)})

    fleet.wait(status="pending", saying=str(lab.second_network.range))


def test_jobs_in_different_blocks_share_no_cpu(fleet, lab):
    [instance] = fleet.start(lab.host(), blocks="auto")
    assert instance["total_blocks"] == len(os.sched_getaffinity(0)) > 1

    runs = [fleet.submit("grep Cpus_allowed_list /proc/self/status", "sleep 600") for _ in range(2)]

    for run in runs:
        fleet.api.wait_for_output(run, b"\n")
    assert len({fleet.api.logs(run) for run in runs}) == 2
    assert fleet.instance()["busy_blocks"] == 2


def test_the_fleets_env_reaches_jobs_under_their_own(fleet, lab):
    fleet.start(lab.host(), env={"PROXY": "a 'b' $c", "LEVEL": "fleet"})

    assert fleet.run('echo "$PROXY" "$LEVEL"', env={"LEVEL": "run"}) == "a 'b' $c run\n"


def test_env_and_blocks_change_in_place(fleet, lab):
    host = lab.host()
    [before] = fleet.start(host, env={"LEVEL": "old"})
    changed = {"env": {"LEVEL": "new"}, "blocks": "auto"}
    assert fleet.plan(host, **changed)["action"] == "update"

    fleet.apply(host, **changed)

    fleet.wait(id=before["id"], status="idle", total_blocks=len(os.sched_getaffinity(0)))
    assert fleet.run("echo $LEVEL") == "new\n"


def test_the_hardware_is_detected(fleet, lab):
    host = lab.host()
    [instance] = fleet.start(host)

    resources = instance["instance_type"]["resources"]
    assert (instance["hostname"], instance["backend"], instance["price"]) == (host.address, "remote", 0)
    assert resources["cpus"] == len(os.sched_getaffinity(0))
    assert resources["cpu_arch"] == {"x86_64": "x86", "aarch64": "arm"}[platform.machine()]
    assert resources["memory_mib"] == pytest.approx(psutil.virtual_memory().total / 2**20, rel=0.01)
    assert resources["disk"]["size_mib"] == pytest.approx(shutil.disk_usage(host.home).free / 2**20, rel=0.1)


@needs_namespace
def test_the_nodes_of_a_task_get_each_others_internal_addresses(fleet, lab):
    hosts = lab.hosts(2, second_network=True)
    fleet.start(*hosts, placement="cluster", ssh_config={"network": str(lab.second_network.range)})
    own = "$(ip -br -4 address show dev eth1 | tr -s ' /' ' ' | cut -d' ' -f3)"

    run = fleet.api.wait(fleet.submit(f"echo {own} $DSTACK_MASTER_NODE_IP $DSTACK_NODES_IPS", nodes=2))

    (master, *told_master), (worker, *told_worker) = [fleet.api.logs(run, job).split() for job in range(2)]
    assert {master.decode(), worker.decode()} == {host.addresses[1] for host in hosts}
    assert told_master == told_worker == [master, master, worker]


def test_a_host_cannot_join_two_fleets(api, fleet, lab):
    host = lab.host()
    fleet.start(host)

    assert host.address in SshFleet(api, "other").refused(host)
    assert [row["name"] for row in api.post("fleets/list")] == ["rack"]


@needs_namespace
def test_a_host_cannot_join_a_second_fleet_under_another_address(api, fleet, lab):
    host, jump, other = lab.host(second_network=True), lab.jump_host(), SshFleet(api, "other")
    [instance] = fleet.start(host)
    run = fleet.hold()

    other.apply(host.entry(hostname=host.addresses[1], proxy_jump=jump.entry()))

    other.wait(saying="same machine as instance 'rack-0'")
    fleet.release(run, host)
    folder = host.home / ".dstackd-agent"
    wait_until(lambda: [path.name for path in folder.iterdir()] == [instance["id"]])


def test_a_deleted_host_joins_again_when_the_file_is_applied_again(fleet, lab):
    hosts = lab.hosts(2)
    fleet.start(*hosts)
    fleet.api.post("fleets/delete_instances", {"name": fleet.name, "instance_nums": [1]})
    fleet.wait(1, status="terminated")
    wait_until_clean(hosts[1])
    assert len(fleet.get()["spec"]["configuration"]["ssh_config"]["hosts"]) == 1

    assert [row["name"] for row in fleet.start(*hosts)] == ["rack-0", "rack-1"]


def test_a_host_that_runs_a_job_cannot_be_removed(fleet, lab):
    busy, other = lab.hosts(2)
    fleet.start(busy, other)
    run = fleet.hold(instances=["rack-0"])

    assert "rack-0" in fleet.refused(other)
    assert "rack-0" in fleet.api.refused("fleets/delete", {"names": [fleet.name]}).message
    fleet.release(run, busy)


def test_many_jobs_leave_no_folders(fleet, lab):
    host = lab.host()
    fleet.start(host, blocks="auto")
    files, processes = len(host.files()), len(host.processes())
    queued = {"retry": {"on_events": ["no-capacity"], "duration": "1h"}}

    runs = [fleet.submit("mkdir -p a/b", "touch a/b/c", "chmod 0 a/b", **queued) for _ in range(20)]

    assert {fleet.api.wait(run)["status"] for run in runs} == {"done"}
    wait_until(lambda: len(host.files()) <= files + 3 and len(host.processes()) <= processes)
