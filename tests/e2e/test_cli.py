"""The unmodified `dstack` command, in both versions. Calls are slow, so the API sets the scene."""

import json
import re
from uuid import uuid4

import pytest

from tests.support.api import latest
from tests.support.clients import CLIENT_VERSIONS, Client, row, version_for
from tests.support.waiting import wait_until

FOREVER = "sleep 600"
WAITS_FOR_CAPACITY = {"on_events": ["no-capacity"], "duration": "1h"}


@pytest.fixture
def client(server, tmp_path):
    return Client(version_for(server), tmp_path).sign_in(server.url, server.api.token)


@pytest.fixture
def name():
    return f"cli-{uuid4().hex[:8]}"


def test_a_task_runs_with_its_arguments_variables_and_secrets(server, client, name):
    (client.home / ".dstack" / "config.yml").unlink()
    client.cli("project", "add", "--name", "main", "--url", server.url, "--token", server.api.token, "-y")
    client.cli("secret", "set", name, "s3cret $value")
    configuration = {
        "name": name,
        "env": ["GIVEN", f"HIDDEN=${{{{ secrets.{name} }}}}"],
        "commands": ['printf "<%s>" "$GIVEN" "$HIDDEN" ${{ run.args }}'],
    }
    plan = client.apply(configuration, "-e", "GIVEN=a b", "--", "--rate", "c d")
    assert re.search(r"ssh \(local\) .* \$0 +idle", row(plan, "1"))
    assert "s3cret" not in plan
    assert server.api.wait(server.api.find(name))["status"] == "done"
    assert client.cli("logs", name) == "<a b><s3cret $value><--rate><c d>"


def test_applying_again_shows_what_changed(server, client, name):
    configuration = {"name": name, "commands": [FOREVER], "env": ["A=1"], "max_duration": "1h"}
    client.apply(configuration)
    first = server.api.wait(server.api.find(name), "running")

    assert "Detected no changes" in client.apply(configuration)

    assert re.search(
        r"can be updated in-place:\s+.*\s+- priority\n", client.apply(configuration | {"priority": 7})
    )
    updated = server.api.find(name)
    assert updated["run_spec"]["configuration"]["priority"] == 7
    assert (latest(updated)["id"], updated["status"]) == (latest(first)["id"], "running")

    replaced = client.apply(configuration | {"priority": 7, "env": ["A=2"]})
    assert re.search(r"cannot be updated in-place:\s+.*\s+- env\n", replaced)
    assert server.api.get(first)["termination_reason"] == "stopped_by_user"
    assert server.api.find(name)["id"] != first["id"]


def test_one_version_takes_over_the_run_of_the_other(server, client, name):
    [version] = set(CLIENT_VERSIONS) - {client.version}
    other = Client(version, client.home)
    configuration = {"name": name, "commands": [FOREVER]}
    client.apply(configuration)
    first = server.api.find(name)
    assert "Detected no changes" in other.apply(configuration)
    assert "updated, detaching" in other.apply(configuration | {"priority": 3})
    assert server.api.find(name)["id"] == first["id"]


def test_ps_prints_runs_in_every_state(server, client, name):
    api = server.api
    api.wait(api.submit("exit 3", name=f"{name}-exited"))
    api.wait(api.submit(name=f"{name}-nowhere", fleets=["[/x]"]))
    api.submit(name=f"{name}-scheduled", schedule={"cron": "0 0 29 2 *"})
    retrying = api.submit("exit 1", name=f"{name}-retrying", retry={"on_events": ["error"], "duration": "1h"})
    api.wait(retrying, "pending")
    for number in range(4):
        api.wait(api.submit(FOREVER, name=f"{name}-busy{number}", retry=WAITS_FOR_CAPACITY), "running")
    queued = api.submit(name=f"{name}-queued", retry=WAITS_FOR_CAPACITY)
    wait_until(lambda: api.get(queued)["status_message"].startswith("waiting"))

    active = client.cli("ps")
    assert "running" in row(active, f"{name}-busy0")
    assert "waiting: all matching instances are busy" in row(active, f"{name}-queued")
    assert "pending" in row(active, f"{name}-scheduled")
    assert re.search("retrying|waiting", row(active, f"{name}-retrying"))  # Its pause may be over.
    assert f"{name}-exited" not in active

    everything = client.cli("ps", "-a", "-v")
    assert "exited (3)" in row(everything, f"{name}-exited")
    assert re.search(r"no capacity .* no fleet named \(/x\)", row(everything, f"{name}-nowhere"))

    statuses = {
        run["run_spec"]["run_name"]: run["status"] for run in json.loads(client.cli("ps", "--json"))["runs"]
    }
    assert (statuses[f"{name}-busy3"], statuses[f"{name}-queued"]) == ("running", "submitted")


def test_logs_start_at_a_time_and_diagnose_shows_the_history(server, client, name, tmp_path):
    gate = tmp_path / "gate"
    run = server.api.submit(
        "printf before", f"until [ -e {gate} ]; do sleep 0.02; done", "printf after", name=name
    )
    server.api.wait_for_output(run, b"before")
    page = server.api.post("logs/poll", {"run_name": name, "job_submission_id": latest(run)["id"]})
    gate.touch()
    server.api.wait(run)
    assert client.cli("logs", name, "--since", page["logs"][-1]["timestamp"]) == "after"
    assert "terminating -> done" in client.cli("logs", "-d", name)


def test_a_stop_can_be_caught_and_an_abort_cannot(server, client, name):
    run = server.api.submit(
        "trap 'echo caught' INT TERM", "echo up", "while :; do sleep 0.1 || :; done", name=name
    )
    server.api.wait_for_output(run, b"up")
    client.cli("stop", "-y", name)
    server.api.wait_for_output(run, b"caught")
    assert server.api.get(run)["status"] == "terminating"
    client.cli("stop", "--abort", "-y", name)
    assert server.api.wait(run)["termination_reason"] == "aborted_by_user"


def test_delete_takes_a_finished_run_only(server, client, name):
    run = server.api.submit(FOREVER, name=name)
    (client.home / "run.dstack.yml").write_text(f"{{type: task, name: {name}, commands: [{FOREVER}]}}")
    assert f"Stop '{name}' first" in client.cli("delete", "-f", "run.dstack.yml", "-y", status=1)
    server.api.stop(run, abort=True)
    server.api.wait(run)
    client.cli("delete", "-f", "run.dstack.yml", "-y")
    assert server.api.get(run)["deleted"]


def test_the_local_fleet_is_listed_with_its_blocks(server, client):
    server.api.wait(server.api.submit(FOREVER), "running")
    assert "1/4 busy" in client.cli("fleet", "list", "-v")
    fleet = json.loads(client.cli("fleet", "get", "local", "--json"))
    assert [(instance["total_blocks"], instance["busy_blocks"]) for instance in fleet["instances"]] == [
        (4, 1)
    ]


def test_offer_lists_a_host_that_runs_no_containers(client):
    assert "ssh (local)" in row(client.cli("offer"), "1")


def test_a_secret_shows_only_when_asked_for_by_name(server, client, name):
    server.api.post("secrets/create_or_update", {"name": name, "value": "s3cret"})
    assert "s3cret" not in row(client.cli("secret", "list"), name)
    assert "s3cret" in row(client.cli("secret", "get", name), name)
    client.cli("secret", "delete", "-y", name)
    assert server.api.refused("secrets/get", {"name": name}).code == "resource_not_exists"


def test_events_are_filtered(server, client, name):
    for suffix in ("a", "b"):
        server.api.wait(server.api.submit(name=f"{name}-{suffix}"))
    events = client.cli("event", "--within-run", f"{name}-a", "--include-target-type", "job", "--since", "1h")
    assert "terminating -> done" in events
    assert all(f"job {name}-a-0-0" in line for line in events.splitlines())


def test_a_refusal_is_printed_in_the_servers_words(client):
    refusal = client.apply({"type": "service", "port": 8000, "commands": ["true"], "replicas": 0}, status=1)
    assert "The service could never have a replica. Raise `replicas`." in refusal


def test_room_is_reserved_backfilled_and_taken_back_after_a_checkpoint(server, client, name, tmp_path):
    api, saved = server.api, tmp_path / "checkpoint"
    (host,) = api.post("/api/instances/list", {"only_active": True})
    whole = {"cpu": f"{max(host['instance_type']['resources']['cpus'], host['total_blocks'])}.."}
    blocker = api.wait(api.submit(FOREVER, max_duration="1h"), "running")
    client.apply(
        {"name": f"{name}-big", "commands": ["true"], "resources": whole, "retry": WAITS_FOR_CAPACITY}
    )
    small = api.submit(retry=WAITS_FOR_CAPACITY)
    wait_until(lambda: "reserved" in api.get(small)["status_message"], what="the small run's reason")
    table = client.cli("ps")
    assert "Room is reserved for it on local-0, and should be free by" in row(table, f"{name}-big")
    behind = row(table, small["run_spec"]["run_name"])
    assert re.search(rf"reserved for run {name}-big.*max_duration.*place 2 of 2 in the queue", behind)

    client.apply({"name": f"{name}-brief", "commands": ["true"], "max_duration": "10m"})
    assert api.wait(server.api.find(f"{name}-brief"))["status"] == "done"

    work = f"[ -e {saved} ] && exit; trap 'echo step 7 > {saved}; exit' TERM; echo ready; {FOREVER} & wait"
    client.apply({"name": name, "commands": [work], "tags": {"dstackd-preemptible": "true"}})
    spare = server.api.find(name)
    wait_until(lambda: b"ready" in api.logs(api.get(spare)), what="the preemptible run's start")
    api.stop(blocker, abort=True)

    assert api.wait(server.api.find(f"{name}-big"))["status"] == api.wait(spare)["status"] == "done"
    first, _ = api.get(spare)["jobs"][0]["job_submissions"]
    assert (first["termination_reason"], saved.read_text()) == ("interrupted_by_no_capacity", "step 7\n")
