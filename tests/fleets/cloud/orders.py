"""Ways to have a `sky` launch something."""

from fleets.models import Instance
from tests.support.api import latest

IMAGE = "team/trainer:1"


def launch_one(sky, name="pool", **fields):
    sky.apply(name, {"min": 0, "target": 1}, **fields)
    return sky.instances()[-1]


def submit(sky, nodes=1, image=IMAGE, **fields):
    """Return a new run, and the pending instances that it holds. Only so can a container be had."""
    if not sky.project.fleets.existing().exists():
        sky.apply(placement="cluster" if nodes > 1 else None, spot_policy="auto")
    run = sky.api.submit(nodes=nodes, image=image, **fields)
    sky.settle()
    held = list(Instance.objects.filter(held_for=run["id"]).order_by("hold_rank"))
    assert len(held) == nodes, ending_of(sky, run)
    return run, held


def submit_to_group(sky, **fields):
    return submit(sky, nodes=2, resources={"gpu": "H100:8"}, **fields)


def ending_of(sky, run, job=0):
    submission = latest(sky.api.get(run), job)
    return submission["termination_reason"], submission["termination_reason_message"]


def fresh(instance):
    return Instance.objects.get(id=instance.id)


def outlast_read_lag(sky):
    sky.work()
    sky.jump(minutes=6)
    sky.work(seconds=10)
