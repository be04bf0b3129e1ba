"""Jobs outlive the server, and the server outlives its broker and its database."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from tests.support.deployments import Deployment
from tests.support.services import Postgres
from tests.support.waiting import freeze, wait_until

WHOLE_LOG = "".join(f"{number}\n" for number in range(1, 20001)).encode()
BOTH = pytest.mark.parametrize("mode", ["embedded", "production"])


class GatedJob:
    """Prints half of its log, and the other half once the test lets it."""

    def __init__(self, api, folder):
        self.api, self.folder = api, folder
        os.mkfifo(folder / "gate")
        commands = ["echo started >> starts", "seq 1 10000", "cat gate", "seq 10001 20000", "touch finished"]
        self.run = api.submit(*commands, working_dir=str(folder))
        api.wait_for_output(self.run, b"10000\n")

    def finish(self):
        (self.folder / "gate").write_text("")
        wait_until((self.folder / "finished").exists)

    def check(self):
        run = self.api.wait(self.run, timeout=60)
        assert (run["status"], len(run["jobs"][0]["job_submissions"])) == ("done", 1)
        assert (self.folder / "starts").read_text() == "started\n"
        assert self.api.logs(run) == WHOLE_LOG


@BOTH
@pytest.mark.parametrize("ends", ["while it is down", "after it is back"])
def test_a_job_outlives_a_sigkill_of_the_whole_server(deploy, tmp_path, mode, ends):
    server = deploy(mode)
    job = GatedJob(server.api, tmp_path)

    server.kill()
    for step in (job.finish, server.start) if ends == "while it is down" else (server.start, job.finish):
        step()

    job.check()


@BOTH
def test_every_accepted_run_of_a_burst_runs_once_across_a_sigkill(deploy, tmp_path, mode):
    server, accepted = deploy(mode), {}

    def submit(number):
        with suppress(OSError):
            accepted[number] = server.api.submit(
                f"echo {number} >> {tmp_path}/ran", retry={"on_events": ["no-capacity"]}
            )

    with ThreadPoolExecutor(4) as pool:
        pool.map(submit, range(150))
        wait_until(lambda: len(accepted) >= 50)
        server.kill()
    server.start()

    wait_until(lambda: not server.api.post("/api/runs/list", {"only_active": True, "limit": 1}), timeout=90)
    assert {server.api.get(run)["status"] for run in accepted.values()} == {"done"}
    ran = list(map(int, (tmp_path / "ran").read_text().split()))
    assert len(ran) == len(set(ran))
    assert set(ran) >= accepted.keys()


def test_a_frozen_worker_is_replaced_and_does_no_harm_when_it_wakes(deploy, tmp_path):
    server = deploy("production")
    server.kill("worker-2", number=signal.SIGTERM)
    assert server.api.wait(server.api.submit())["status"] == "done"  # So worker-1 holds the lease.

    freeze(server.processes["worker-1"].pid)
    server.start("worker-2")
    job = GatedJob(server.api, tmp_path)
    server.processes["worker-1"].send_signal(signal.SIGCONT)
    server.kill("worker-2", number=signal.SIGTERM)

    job.finish()
    job.check()


def test_requests_succeed_while_redis_is_down_and_the_work_follows_when_it_is_back(deploy, tmp_path):
    server = deploy("production")
    job = GatedJob(server.api, tmp_path)

    server.redis.stop()
    submitted = server.api.submit("echo late")
    job.finish()
    server.redis.start()

    job.check()
    assert server.api.wait(submitted)["status"] == "done"


def test_a_job_outlives_a_restart_of_postgresql(tmp_path, redis):
    with Postgres() as postgres, Deployment.production(tmp_path, postgres, redis) as server:
        job = GatedJob(server.api, tmp_path)

        postgres.stop()
        assert "database" in server.api.refused("runs/get", {"run_name": "any"}, status=503).message
        job.finish()
        postgres.start()

        job.check()
        assert server.api.wait(server.api.submit())["status"] == "done"
