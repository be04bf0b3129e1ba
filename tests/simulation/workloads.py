from dataclasses import replace
from datetime import timedelta
from uuid import UUID

from dstackd.simulation.generator import START, STOP_DURATION, Recipe, generate
from dstackd.simulation.workload import Submission
from runs.decisions.demand import Asker, Demand
from runs.decisions.seats import Waiting
from runs.decisions.standing import Owner, Rank

HOUR = timedelta(hours=1)
SMALL = Recipe(seed=0, hosts=6, gpus=4, price=2, load=1.5, days=1, projects=2, skew=2, users=2, preemptible=0)


def generated(**changes):
    return generate(replace(SMALL, **changes))


def job(at, hours, *, gpus=4, project=1, limit=None, is_firm=True):
    return at, hours, gpus, project, limit, is_firm


def on_one_host(*jobs, hours=10):
    """It has 4 GPUs, at $2 an hour each. The jobs are oldest first, and times are in hours."""
    submissions = []
    for number, (at, duration, gpus, project, limit, is_firm) in enumerate(jobs):
        demand = Demand.model_validate({"resources": {"gpu": gpus}})
        waiting = Waiting(
            UUID(int=number),
            (demand.shape, Asker(f"p{project}", False)),
            demand,
            run_id=UUID(int=number),
            owner=Owner(UUID(int=project), UUID(int=1)),
            rank=Rank(is_firm=is_firm),
            time_limit=limit and limit * HOUR,
            may_wait=True,
        )
        submissions.append(Submission(waiting, START + at * HOUR, duration * HOUR, STOP_DURATION))
    window = {"measured_from": START, "measured_until": START + hours * HOUR}
    return replace(generated(hosts=1), submissions=submissions, **window)
