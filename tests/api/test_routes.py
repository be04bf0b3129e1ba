"""The routes that dstack lacks, those of dstack's that are left out, and what the busiest ones cost."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleets.specs.sizes import MAX_NODES
from tests.api.tour import LOGIN
from tests.support.fleets import fleet_spec


def test_a_finished_run_runs_again_as_the_callers(api, api_as, estate):
    estate.add_host()
    run, ann = api.submit("python train.py", name="train"), api_as("ann", "user")
    assert "still active" in ann.refused("runs/run_again", {"run_name": "train"}).message
    estate.end(run)

    again = ann.post("runs/run_again", {"run_name": "train"})
    named = ann.post("runs/run_again", {"id": run["id"], "new_name": "retrain"})

    assert [each["run_spec"]["run_name"] for each in (again, named)] == ["train-again", "retrain"]
    assert (again["user"], again["run_spec"]["configuration"]["commands"]) == ("ann", ["python train.py"])


def test_a_priority_is_changed_within_its_bounds(api):
    run = api.submit(name="train")

    changed = api.post("runs/set_priority", {"run_name": "train", "priority": 80})

    assert changed == api.get(run)
    assert changed["run_spec"]["configuration"]["priority"] == 80
    api.refused("runs/set_priority", {"run_name": "train", "priority": 101}, status=422)


def test_hosts_are_added_and_removed_and_the_spec_follows(api):
    def hosts(fleet):
        assert LOGIN["ssh_key"]["private"].split("\n")[1] not in str(fleet)
        return fleet["spec"]["configuration"]["ssh_config"]["hosts"]

    api.post("fleets/create", {"spec": fleet_spec("rack", ["a.test"], ssh_config=LOGIN)})

    assert hosts(api.post("fleets/add_hosts", {"name": "rack", "hosts": ["b.test"]})) == ["a.test", "b.test"]
    assert hosts(api.post("fleets/remove_hosts", {"name": "rack", "instance_nums": [0]})) == ["b.test"]


def test_a_fleet_takes_no_more_hosts_than_its_file_could_list(api):
    api.post("fleets/create", {"spec": fleet_spec("rack", ["a.test"], ssh_config=LOGIN)})
    more = [f"h{number}.test" for number in range(MAX_NODES)]
    assert "1,000 hosts" in api.refused("fleets/add_hosts", {"name": "rack", "hosts": more}).message


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("presets/push", "no presets"),
        ("templates/list", "no templates"),
        ("/api/sshproxy/get_upstream", "SSH"),
    ],
)
def test_a_route_that_is_left_out_says_why(api, path, why):
    assert why in api.refused(path, status=404).message


def test_a_run_of_many_jobs_takes_as_many_queries_as_one_of_one(api, estate):
    for _ in range(4):
        estate.add_host(cluster=True)

    def queries_for(run):
        estate.settle()
        with CaptureQueriesContext(connection) as queries:
            api.post("runs/get", {"run_name": run["run_spec"]["run_name"]})
        return len(queries)

    assert queries_for(api.submit()) == queries_for(api.submit(nodes=3)) == 4
