"""Prints the milliseconds that the pure pass takes for so many waiting jobs, on 1,000 busy instances."""

import random
import statistics
import sys
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from backends.offers import Gpu, Hardware, Offer
from fleets.decisions.capacity import FleetCapacity, Host
from runs.decisions.candidates import Supply
from runs.decisions.demand import Asker, Demand
from runs.decisions.rounds import decide_round
from runs.decisions.seats import Placed, Waiting
from runs.decisions.standing import Limits, Owner, Rank, Standing, Tenant

INSTANCES, PROJECTS, USERS = 1000, 4, 5
NOW = datetime(2026, 1, 1, tzinfo=UTC)
TIME_LIMITS = [None, *(timedelta(hours=hours) for hours in (1, 8, 48))]
SIZES = [(1, 1)] * 6 + [(2, 1), (4, 1), (8, 1), (8, 4)]  # GPUs and nodes.

dice = random.Random(1)
projects = [uuid4() for _ in range(PROJECTS)]
owners = [Owner(project, uuid4()) for project in projects for _ in range(USERS)]


def busy_hosts():
    """Two jobs on each, a tenth of them preemptible, and a GPU free on every 50th."""
    hosts, tenants = [], []
    for number in range(INSTANCES):
        hardware = Hardware(128, 2**20, 2**21 + number, (Gpu("nvidia", "H100", 81920),) * 8, "x86")
        free = (7,) if number % 50 == 0 else ()
        host = Host(uuid4(), f"rack-{number}", number, "", Offer("remote", "", "ssh", hardware), 8, free)
        hosts.append(host)
        for blocks in (0, 1, 2, 3), (4, 5, 6) if free else (4, 5, 6, 7):
            held = (host.id, blocks, "h100", len(blocks), 0, NOW - timedelta(hours=dice.random()))
            rank = Rank(is_firm=dice.random() > 0.1)
            tenants.append(Tenant(uuid4(), dice.choice(owners), rank, *held, NOW + timedelta(dice.random())))
    return hosts, tenants


def waiting_jobs(count):
    demands = [Demand(resources={"gpu": gpus}, nodes=nodes) for gpus, nodes in SIZES]
    for _ in range(count):
        demand, owner = dice.choice(demands), dice.choice(owners)
        shape = (demand.shape, Asker(str(owner.project_id), may_use_local=False))
        fields = {"owner": owner, "time_limit": dice.choice(TIME_LIMITS), "may_wait": True}
        yield Waiting(uuid4(), shape, demand, run_id=uuid4(), **fields)


def milliseconds(queue, hosts, standing):
    fleet = FleetCapacity(
        uuid4(), "rack", tuple(map(replace, hosts)), is_cluster=True
    )  # With nothing cached.
    began = time.perf_counter()
    decisions = decide_round(queue, dict.fromkeys(projects, Supply([fleet])), standing)
    took = (time.perf_counter() - began) * 1000
    assert len(decisions) == len(queue)
    assert any(isinstance(decision, Placed) for decision in decisions.values())
    return took


hosts, tenants = busy_hosts()
limits = {Owner(project): Limits(max_gpus={"h100": 3000}, shares_fairly=True) for project in projects}
queue = list(waiting_jobs(int(sys.argv[1])))
print(statistics.median(milliseconds(queue, hosts, Standing(NOW, limits, tenants)) for _ in range(5)))
