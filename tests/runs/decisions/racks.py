"""What a scheduling pass is given, built without a database."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from backends.offers import Offer
from fleets.decisions.capacity import FleetCapacity, Host
from runs.decisions.candidates import Supply
from runs.decisions.demand import Asker, Demand
from runs.decisions.rounds import decide_round
from runs.decisions.seats import NoRoom, Waiting
from runs.decisions.standing import Limits, Owner, Rank, Standing, Tenant
from tests.support.estate import hardware

NOW = datetime(2026, 3, 10, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)
LAB, WEB = Owner(uuid4()), Owner(uuid4())
ANN, BOB, CAT = LAB._replace(user_id=uuid4()), LAB._replace(user_id=uuid4()), WEB._replace(user_id=uuid4())


def host(name, *, blocks=1, free=None, price=0.0, cpus=16, memory_gb=128, disk_gb=500, gpus=0, **flags):
    offer = Offer(
        "remote", "lab", "ssh", hardware(cpus=cpus, memory_gb=memory_gb, disk_gb=disk_gb, gpus=gpus), price
    )
    free_blocks = tuple(range(blocks if free is None else free))
    return Host(uuid4(), name, int(name[-1]), f"{name}.lab", offer, blocks, free_blocks, **flags)


def fleet(*hosts, name=None, **flags):
    name = name or hosts[0].name[:-2]
    return FleetCapacity(uuid4(), name, hosts, is_local=name == "local", **flags)


def waiting(*, admin=True, **fields):
    demand = Demand.model_validate({"resources": {}, **fields})
    return Waiting(uuid4(), (demand.shape, Asker("main", admin)), demand)


class Rack:
    """Hosts of 8 GPUs, one for each block, with who holds them and who waits."""

    def __init__(self, hosts=1, **traits):
        self.hosts = [host(f"a-{n}", blocks=8, gpus=8, **traits) for n in range(hosts)]
        self.fleet_size = hosts
        self.tenants, self.queue, self.limits, self.gpu_hours, self.names = [], [], {}, {}, {}

    def hold(self, gpus, *, on=0, name="", owner=ANN, hours_left=None, age=1, priority=0, firm=True, **flags):
        it = self.hosts[on]
        run_id = next((known for known, its in self.names.items() if name and its == name), uuid4())
        self.names[run_id] = name
        blocks, self.hosts[on] = it.free_blocks[:gpus], replace(it, free_blocks=it.free_blocks[gpus:])
        ends_by = None if hours_left is None else NOW + hours_left * HOUR
        held = (it.id, blocks, "h100", gpus, it.price_of(blocks), NOW - age * HOUR, ends_by)
        self.tenants.append(Tenant(run_id, owner, Rank(priority, firm), *held, **flags))
        return self

    def ask(self, name, gpus, *, owner=ANN, hours=None, priority=0, firm=True, nodes=1, only=None, **flags):
        bare = waiting(resources={"gpu": gpus}, nodes=nodes, instances=only)
        fields = {"owner": owner, "rank": Rank(priority, firm), "time_limit": hours and hours * HOUR}
        self.queue.append(replace(bare, name=name, run_id=uuid4(), **fields, **{"may_wait": True} | flags))
        return self

    def serve(self, *replicas):
        """One service, with each replica's demand."""
        run_id = uuid4()
        for number, fields in enumerate(replicas):
            bare = waiting(**{"resources": {"gpu": 8}, "port": 80} | fields)
            self.queue.append(replace(bare, name=f"web-{number}", run_id=run_id, owner=ANN, may_wait=True))
        return self

    def in_fleets_of(self, size):
        self.fleet_size = size
        return self

    def trouble(self, trouble, *, on=0):
        self.hosts[on] = replace(self.hosts[on], trouble=trouble)
        return self

    def limit(self, owner, **limits):
        self.limits[owner] = Limits("them", **limits)
        return self

    def ask_of(self, decide):
        starts = range(0, len(self.hosts), self.fleet_size)
        supply = Supply([fleet(*self.hosts[it : it + self.fleet_size], is_cluster=True) for it in starts])
        standing = Standing(NOW, self.limits, self.tenants, self.gpu_hours)
        decisions = decide(self.queue, {LAB.project_id: supply, WEB.project_id: supply}, standing)
        names = {it.job_id: it.name for it in self.queue}
        return {names[job_id]: decision for job_id, decision in decisions.items()}

    def decide(self):
        return self.ask_of(decide_round)

    def placed(self):
        return " ".join(name for name, it in self.decide().items() if not isinstance(it, NoRoom))

    def victims(self):
        refusals = (it for it in self.decide().values() if isinstance(it, NoRoom))
        return " ".join(sorted(self.names[run_id] for it in refusals for run_id in it.victims))


def behind_big(hours_left=2, **big):
    return Rack().hold(4, hours_left=hours_left).ask("big", 8, **big)


def at_quota(owner=ANN, hours_left=2, **limits):
    """The hosts have room for the big run, and its quota has not."""
    return Rack(3).hold(4, hours_left=hours_left).ask("big", 8).limit(owner, max_gpus={"h100": 8}, **limits)


def used(rack, hours):
    rack.gpu_hours = hours
    return rack
