"""GPUs on SSH hosts, as stand-ins for the vendors' tools tell of them."""

import re
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from uuid import UUID

import pytest

from tests.support.api import latest
from tests.support.clients import CLIENT_VERSIONS, Client
from tests.support.deployments import Deployment
from tests.support.fleets import SMALL, SshFleet
from tests.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("watchful")

SHOW = 'echo "$CUDA_VISIBLE_DEVICES/$ROCR_VISIBLE_DEVICES/$DSTACK_GPUS_PER_NODE held"; sleep 600'
WAIT = {"on_events": ["no-capacity"], "duration": "1h"}


@pytest.fixture(scope="module")
def watchful_server(tmp_path_factory):
    """Its hosts are sampled every second, and so checked every six."""
    settings = {"local_blocks": 0, "metrics_seconds": 1, "network_mode": "bridge"}
    with Deployment.embedded(tmp_path_factory.mktemp("watchful"), **settings) as server:
        yield server


def submit(fleet, gpu, **fields):
    return fleet.submit(SHOW, resources=SMALL | {"gpu": gpu}, **fields)


def shown(api, run):
    api.wait_for_output(run, b"held")
    return api.logs(run).split()[0].decode()


def gpus_of(instance):
    return [(gpu["vendor"], gpu["name"]) for gpu in instance["instance_type"]["resources"]["gpus"]]


def test_jobs_that_share_a_host_never_share_a_gpu(api, fleet, lab):
    plain, docker, amd = lab.host(), lab.host(engine=True), lab.host()
    plain.add_gpus(count=4)
    docker.add_gpus(count=4)
    amd.add_gpus("amd", count=2)
    other = SshFleet(api, "other")
    other.apply(amd, blocks="auto")
    instances = [*fleet.start(plain, docker, blocks="auto"), other.wait(status="idle")]
    h100s, mi300xs = [("nvidia", "H100")] * 4, [("amd", "MI300X")] * 2
    assert [gpus_of(each) for each in instances] == [h100s, h100s, mi300xs]
    assert [each["total_blocks"] for each in instances] == [4, 4, 2]

    greedy = {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    processes = [submit(fleet, count, instances=["rack-0"], env=greedy) for count in (1, 2, 1)]
    containers = [submit(fleet, count, instances=["rack-1"], env=greedy) for count in (1, 2, 1)]
    on_amd = [submit(other, 1) for _ in range(2)]

    assert [shown(api, run) for run in processes] == ["0//1", "1,2//2", "3//1"]
    assert [shown(api, run) for run in containers] == ["0//1", "0,1//2", "0//1"]
    given = [docker.engine.inspect(latest(run)["id"])["HostConfig"] for run in containers]
    assert [each["DeviceRequests"][0]["DeviceIDs"] for each in given] == [["0"], ["1", "2"], ["3"]]
    assert [shown(api, run) for run in on_amd] == ["0/0/1", "0/1/1"]

    # Blocks that come free elsewhere are of no use to a run that names its place.
    waiting = submit(fleet, 2, instances=["rack-0"], retry=WAIT)
    api.stop(*containers, *on_amd, abort=True)
    fleet.wait(1, status="idle")
    other.wait(status="idle")
    assert api.get(waiting)["status"] == "submitted"
    api.stop(processes[0], processes[2], abort=True)
    assert shown(api, waiting) == "0,3//2"

    # The server's setting holds even for a job with the whole host.
    whole = submit(fleet, "H100:4")
    assert shown(api, whole) == "0,1,2,3//4"
    assert docker.engine.inspect(latest(whole)["id"])["HostConfig"]["NetworkMode"] == "bridge"


def sample_with_gpu(api, run):
    """One for which the tool answered too late shows 0."""
    metrics = api.metrics(run)
    return any(metrics.get("gpu_util_percent_gpu0", ())) and metrics


def repeat_the_last_five_minutes(server, *runs):
    """No policy has a shorter window. Make it as if each job had given its latest sample for that long."""
    readings = "cpu_percent, memory_bytes, working_set_bytes, gpu_busy_percent, gpu_memory_bytes"
    repeat = f"""
        INSERT INTO fleets_usagesample (allocation_id, taken_at, {readings})
        SELECT allocation_id, datetime('now', ?), {readings} FROM fleets_usagesample
        WHERE allocation_id = ? ORDER BY taken_at DESC LIMIT 1
    """
    with closing(sqlite3.connect(server.data_dir / "dstackd.db", timeout=30)) as database, database:
        for job_id in (UUID(latest(run)["id"]).hex for run in runs):
            database.executemany(repeat, [(f"-{ago} seconds", job_id) for ago in range(1, 301)])
            database.execute(
                "UPDATE runs_job SET started_at = datetime('now', '-5 minutes') WHERE id = ?", [job_id]
            )
        due = [[UUID(run["id"]).hex] for run in runs]
        database.executemany("UPDATE runs_run SET due_at = datetime('now') WHERE id = ?", due)


def test_each_job_s_own_gpu_is_measured_and_an_idle_one_ends_it(server, api, fleet, lab, tmp_path):
    host = lab.host(engine=True)
    gpus = host.add_gpus(count=2)
    gpus.set_gpu(0, busy_percent=87, used_mib=40 * 1024)
    gpus.set_gpu(1, busy_percent=3)
    fleet.start(host, blocks=2)
    policy = {"min_gpu_utilization": 10, "time_window": "5m"}
    busy, idle = (submit(fleet, 1, name=name, utilization_policy=policy) for name in ("busy", "idle"))

    for run, percent in ((busy, 87), (idle, 3)):
        metrics = wait_until(partial(sample_with_gpu, api, run))
        assert (metrics["gpu_util_percent_gpu0"], metrics["gpus_detected_num"]) == ([percent], [1])
        assert 0 < metrics["memory_working_set_bytes"][0] < metrics["memory_usage_bytes"][0]
    repeat_the_last_five_minutes(server, busy, idle)

    def show_metrics(version):
        client = Client(version, tmp_path / version).sign_in(server.url, api.token, api.project)
        return client.cli("metrics", "busy")

    with ThreadPoolExecutor() as pool:
        for table in pool.map(show_metrics, CLIENT_VERSIONS):
            assert "87%" in table, table
            assert re.search(r"40(\.0+)?GB/", table), table

    job = latest(api.wait(idle))
    assert job["termination_reason"] == "terminated_due_to_utilization_policy"
    assert job["termination_reason_message"] == "GPU 0 was under 10 % busy for 300 s."
    assert api.get(busy)["status"] == "running"


def test_jobs_keep_off_a_sick_gpu_and_find_one_that_appears_later(api, fleet, lab):
    ailing, bare = lab.hosts(2)
    gpus = ailing.add_gpus(count=2)
    assert [len(gpus_of(each)) for each in fleet.start(ailing, bare, blocks="auto")] == [2, 0]
    running = submit(fleet, 1)
    assert shown(api, running) == "0//1"

    gpus.set_gpu(1, faults=["needs_reset"])
    bare.add_gpus(model="NVIDIA L40S", memory_mib=46068)
    fleet.wait(0, health_status="failure")
    wait_until(lambda: gpus_of(fleet.instance(1)) == [("nvidia", "L40S")])

    assert shown(api, submit(fleet, "L40S")) == "0//1"
    waiting = submit(fleet, "H100", retry=WAIT)
    wait_until(lambda: re.search("unhealthy: GPU 1 .*reset", api.get(waiting)["status_message"]))

    gpus.set_gpu(1, faults=[])
    assert shown(api, waiting) == "1//1"
    assert fleet.instance(0)["health_status"] == "healthy"
    assert api.get(running)["status"] == "running"
