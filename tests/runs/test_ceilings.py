"""Runs that their allowances would never let start."""

import pytest

from runs.decisions.ceilings import why_above
from runs.decisions.demand import Demand
from runs.decisions.standing import Limits
from tests.support.api import task

PREEMPTIBLE = {"tags": {"dstackd-preemptible": "true"}}


def gpus(holder="p", **limits):
    return Limits(holder, max_gpus=limits)


CASES = {
    "exactly the quota": ("4", 2, [gpus(any=8)], None),
    "nodes count": ("4", 3, [gpus(any=8)], "it needs 12 GPUs on 3 nodes, and `max_gpus.any` of p is 8"),
    "the least of a range": ("H100:2..16", 1, [gpus(any=2, h100=2)], None),
    "no GPUs under a quota of none": ("0", 1, [gpus(any=0)], None),
    "no type is named": ("8", 1, [gpus(h100=0)], None),
    "its type": ("H100", 1, [gpus(h100=0)], "it needs 1 GPU, and `max_gpus.h100` of p is 0"),
    "another type is free": ("H100,A100:8", 1, [gpus(h100=0)], None),
    "nodes of two types": ("H100,A100:8", 2, [gpus(h100=8, a100=8)], None),
    "one node has one type": (
        "H100,A100:8",
        1,
        [gpus("u", h100=4, a100=8), gpus(h100=8, a100=4)],
        "it needs 8 GPUs, and `max_gpus.h100` of u is 4, and `max_gpus.a100` of p is 4",
    ),
    "as many nodes as instances": ("0", 2, [Limits("p", max_instances=2, max_active_runs=1)], None),
    "no instances": (
        "0",
        1,
        [Limits("p", max_instances=0)],
        "it needs 1 instance, and `max_instances` of p is 0",
    ),
    "no runs": ("0", 1, [gpus("u"), Limits("p", max_active_runs=0)], "`max_active_runs` of p is 0"),
}


@pytest.mark.parametrize(("gpu", "nodes", "ceilings", "expected"), CASES.values(), ids=CASES.keys())
def test_only_what_no_wait_would_help_is_above_a_quota(gpu, nodes, ceilings, expected):
    assert why_above(Demand(resources={"gpu": gpu}, nodes=nodes), ceilings) == expected


def refusal(api, **fields):
    planned = api.refused("runs/get_plan", {"run_spec": task(**fields)}).message
    assert api.refused("runs/apply", {"plan": {"run_spec": task(**fields)}, "force": True}).message == planned
    return planned


def test_a_preemptible_run_may_borrow_beyond_its_projects_gpus_but_not_its_users(api, api_as):
    ann, eight = api_as("ann", "user"), {"resources": {"gpu": 8}}
    api.post("allowances/set", {"max_gpus": {"any": 4}, "max_instances": 1})
    api.post("allowances/set", {"username": "ann", "max_gpus": {"any": 6}})
    assert "`max_gpus.any` of project main is 4" in refusal(api, **eight, **PREEMPTIBLE)

    api.post("allowances/set", {"may_borrow": True})

    api.submit(**eight, **PREEMPTIBLE)
    assert "`max_gpus.any` of project main is 4" in refusal(api, **eight)
    assert "`max_instances` of project main is 1" in refusal(api, nodes=2, **PREEMPTIBLE)
    assert "`max_gpus.any` of user ann in project main is 6" in refusal(ann, **eight, **PREEMPTIBLE)


def test_each_group_of_a_service_is_judged_and_offers_are_listed_anyway(api):
    api.post("allowances/set", {"max_gpus": {"any": 1}})
    groups = [
        {"name": f"g{n}", "replicas": 2, "commands": ["serve"], "resources": {"gpu": n}} for n in (1, 2)
    ]
    spec = {"configuration": {"type": "service", "port": 80, "groups": groups}}

    assert "it needs 2 GPUs" in api.refused("runs/get_plan", {"run_spec": spec}).message
    api.post("gpus/list", {"run_spec": task(resources={"gpu": 2})})


def test_no_door_gives_a_run_more_than_its_owners_max_priority(api, api_as, estate):
    ann, web = api_as("ann", "user"), {"name": "web", "type": "service", "port": 80}
    ann.stop(ann.submit(name="old", priority=60))
    estate.settle()
    ann.submit(**web, priority=60)
    ann.post("runs/apply", {"plan": {"run_spec": task(**web, priority=5)}, "force": True})
    api.post("allowances/set", {"max_priority": 70})
    api.post("allowances/set", {"username": "ann", "max_priority": 50})

    refusals = {
        refusal(ann, priority=60),
        refusal(api, **web, priority=60),
        api.refused("runs/set_priority", {"run_name": "web", "priority": 60}).message,
        api.refused("runs/rollback", {"run_name": "web", "deployment_num": 0}).message,
        ann.refused("runs/run_again", {"run_name": "old"}).message,
    }

    assert refusals == {"`priority` is 60, and `max_priority` of user ann in project main is 50. Lower it."}
    ann.post("runs/set_priority", {"run_name": "web", "priority": 50})
    api.post("runs/run_again", {"run_name": "old"})
    assert "of project main is 70" in refusal(api, priority=71)
