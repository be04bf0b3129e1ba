"""Plans over a large catalogue, and launches, against the stand-in clouds."""

import statistics
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager

from backends.inquiries import FRESH_FOR
from tests.bench.figures import Figure
from tests.support.cloud_hosts import LabHosts, point_at
from tests.support.clouds import STAND_INS, new_cloud
from tests.support.deployments import Deployment
from tests.support.lab import Lab
from tests.support.services import Postgres, Redis
from tests.support.waiting import wait_until

TYPES = 1000
LAUNCHES = 5
RACK = 100
AWS_FLOOR_SECONDS = (RACK - 5) / 2  # RunInstances: a burst of 5, then 2 a second.


def clouds(folder):
    for number, suite in enumerate((plans, one_machine, many_machines)):
        (folder / str(number)).mkdir()
        yield from suite(folder / str(number))


@contextmanager
def serving(folder, *stand_ins):
    with Postgres(durable=True) as postgres, Redis() as redis:
        server = Deployment.production(folder, postgres, redis, local_blocks=0)
        with point_at(server, *stand_ins):
            for cloud in stand_ins:
                server.api.post("backends/create", cloud.config)
            yield server
            assert "Traceback" not in server.log(), server.log()


def apply_fleet(server, name, nodes, **fields):
    spec = {"configuration": {"name": name, "nodes": nodes, **fields}, "profile": {}}
    server.api.post("fleets/apply", {"plan": {"spec": spec}, "force": True})


def plans(folder):
    with new_cloud("aws") as cloud, serving(folder, cloud) as server:
        apply_fleet(server, "pool", "0..", spot_policy="auto")
        for regions in (25, 50, 100):
            offers = TYPES * regions * 2
            stock = [sys.executable, "-m", "tests.bench.stock", str(TYPES), str(regions)]
            subprocess.run(stock, env=server.environment, check=True)
            samples = []
            for _ in range(21):
                began = time.monotonic()
                plan = server.api.plan(spot_policy="auto")
                samples.append((time.monotonic() - began) * 1000)
                assert plan["job_plans"][0]["total_offers"] == offers
            target = 100 if offers == 100_000 else None
            yield Figure(
                f"a plan over {offers:,} offers, median of 20", statistics.median(samples[1:]), "ms", target
            )
            if target:
                yield Figure("the first, which loads and indexes them", samples[0], "ms")


def backends(folder):
    """All six, with one hanging at a time. Only a `reservation` has a plan ask one of the catalogue's."""
    with ExitStack() as stack:
        clouds = {kind: stack.enter_context(new_cloud(kind)) for kind in STAND_INS}
        server = stack.enter_context(serving(folder, *clouds.values()))
        apply_fleet(server, "pool", "0..", spot_policy="auto")
        cases = {"vastai": {}, "runpod": {}, "kubernetes": {}, "aws": {"reservation": "cr-0123456789abcdef0"}}
        for kind, fields in cases.items():
            with hanging(clouds[kind]):
                time.sleep(FRESH_FOR.total_seconds())  # So that all live backends are to be asked.
                first, *later = (timed_plan(server, kind, fields) for _ in range(11))
            yield Figure(f"{kind} hangs: the first plan", first, "s", at_most=3)
            yield Figure(f"{kind} hangs: the next 10, median", statistics.median(later) * 1000, "ms")
            wait_until(
                lambda: not plan_for_a_gpu(server)["backend_problems"], timeout=120, what="its recovery"
            )


@contextmanager
def hanging(cloud):
    released, answer = threading.Event(), cloud.answer

    def hang(request):
        released.wait()
        return answer(request)

    cloud.answer = hang
    try:
        yield
    finally:
        del cloud.answer
        released.set()


def plan_for_a_gpu(server, **fields):
    return server.api.plan(image="busybox", resources={"gpu": "24GB"}, **fields)["job_plans"][0]


def timed_plan(server, missing, fields):
    began = time.monotonic()
    plan = plan_for_a_gpu(server, **fields)
    seconds = time.monotonic() - began
    assert missing in [it.partition(":")[0] for it in plan["backend_problems"]], plan["backend_problems"]
    assert fields or {offer["backend"] for offer in plan["offers"]} == set(STAND_INS)
    return seconds


class TimedHosts(LabHosts):
    def boot(self, vm):
        began = time.monotonic()
        address = super().boot(vm)
        self.boot_seconds = time.monotonic() - began
        return address


def one_machine(folder):
    with Lab() as lab:
        hosts = TimedHosts(lab)
        with (
            new_cloud("aws", hosts=hosts) as aws,
            new_cloud("gcp", hosts=hosts) as gcp,
            serving(folder, aws, gcp) as server,
        ):
            apply_fleet(server, "pool", "0..", idle_duration=0)
            for cloud in (aws, gcp):
                samples = []
                for _ in range(LAUNCHES + 1):
                    began = time.monotonic()
                    run = server.api.submit("sleep 600", image="busybox", backends=[cloud.TYPE])
                    assert server.api.wait(run, "running")["status"] == "running"
                    samples.append(time.monotonic() - began - hosts.boot_seconds)
                    server.api.stop(run, abort=True)
                    wait_until(lambda cloud=cloud: not cloud.machines(), what="the machine's end")
                name = f"{cloud.TYPE}: submit to running, less the boot"
                yield Figure(f"{name}, median of {LAUNCHES}", statistics.median(samples[1:]), "s", at_most=2)
                yield Figure(f"{name}, the first time", samples[0], "s")


def many_machines(folder):
    with (
        new_cloud("aws", is_rate_limited=True) as aws,
        new_cloud("gcp") as gcp,
        serving(folder, aws, gcp) as server,
    ):
        for cloud, target in ((gcp, None), (aws, round(AWS_FLOOR_SECONDS * 1.1))):
            cloud.is_slow = True  # No machine gets an address, so none is dialled.
            began = time.monotonic()
            apply_fleet(server, cloud.TYPE, RACK, backends=[cloud.TYPE])
            wait_until(lambda cloud=cloud: len(cloud.vms) >= RACK, timeout=300, what=f"{RACK} machines")
            yield Figure(
                f"{cloud.TYPE}: apply to {RACK} accepted launches", time.monotonic() - began, "s", target
            )
            server.api.post("fleets/delete", {"names": [cloud.TYPE]})
            wait_until(
                lambda cloud=cloud: all(vm.state == "leaving" for vm in cloud.vms),
                timeout=300,
                what="their end",
            )
            cloud.catch_up()
            assert len(cloud.vms) == RACK
        yield Figure("aws: calls that the provider throttled", aws.throttled, "calls")
