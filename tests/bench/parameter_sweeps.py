"""The largest parameter sweep: its submission, its cost while it waits, and its stop."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.bench import load
from tests.bench.figures import Figure, cpu_percent, processes_of, seconds_for
from tests.support.api import task
from tests.support.deployments import Deployment
from tests.support.services import Postgres, Redis

RUNS = 10_000
WATCHED_SECONDS = 10


def production(folder):
    with (
        Postgres(durable=True) as postgres,
        Redis() as redis,
        Deployment.production(folder, postgres, redis, local_blocks=2) as server,
    ):
        yield from measure(server)


def embedded(folder):
    with Deployment.embedded(folder, local_blocks=2) as server:
        yield from measure(server)


def measure(server):
    api = server.api
    api.post("secrets/create_or_update", {"name": "key", "value": "hush"})
    api.wait(api.submit("sleep infinity"), "running")
    yield Figure("CPU before", cpu_percent(processes_of(server), WATCHED_SECONDS), "% of a core")

    envs = [{"SEED": seed, "KEY": "${{ secrets.key }}"} for seed in range(RUNS)]
    body = {"name": "grid", "run_spec": task("sleep infinity"), "envs": envs, "max_running": 1}
    with ThreadPoolExecutor(1) as pool:
        submission, others = pool.submit(seconds_for, api.post, "parameter_sweeps/submit", body), []
        while not submission.done():
            others.append(seconds_for(api.submit, schedule={"cron": "0 0 1 1 *"}))
            time.sleep(0.05)
    yield Figure(f"submit {RUNS} runs", submission.result(), "s", at_most=10)
    yield Figure("slowest submission of another run meanwhile", max(others) * 1000, "ms")
    yield Figure("repeat the call", seconds_for(api.post, "parameter_sweeps/submit", body), "s")

    def wait_for(condition):
        ticks = load.ticks(300, shortest=0.5)
        assert any(condition(api.post("parameter_sweeps/get", {"name": "grid"})) for _ in ticks)

    wait_for(lambda sweep: sweep["counts"]["running"])
    yield Figure("CPU while they wait", cpu_percent(processes_of(server), WATCHED_SECONDS), "% of a core")
    api.post("parameter_sweeps/stop", {"name": "grid"})
    yield Figure("stop, until all have ended", seconds_for(wait_for, lambda it: it["finished_at"]), "s")
    assert "Traceback" not in server.log(), server.log()
