from uuid import uuid4

from tests.support.api import task
from tests.support.clients import Client, row, version_for
from tests.support.waiting import wait_until


def test_the_client_follows_a_pipeline_with_a_parameter_sweep_in_it(server, tmp_path):
    api, name, gate, turn = server.api, f"after-{uuid4().hex[:8]}", tmp_path / "gate", tmp_path / "turn"
    client = Client(version_for(server), tmp_path).sign_in(server.url, api.token)
    wait = "until [ -e {} ]; do sleep 0.1; done".format
    api.submit(wait(gate), name=name)
    spec = task(wait(turn), "exit $STATUS", tags={"dstackd-after": name})
    envs = [{"STATUS": 0}, {"STATUS": 1}]
    api.post("parameter_sweeps/submit", {"name": name, "run_spec": spec, "envs": envs, "max_running": 1})

    client.apply({"name": f"{name}-next", "commands": ["true"], "tags": {"dstackd-after": f"{name}-0"}})
    gate.touch()
    api.wait(server.api.find(f"{name}-0"), "running")
    wait_until(lambda: "at a time" in api.find(f"{name}-1")["status_message"], what="the next run's release")
    table = client.cli("ps")
    assert f"waiting: parameter sweep '{name}' runs 1 at a time" in row(table, f"{name}-1")
    assert f"waiting: run '{name}-0' is not done yet" in row(table, f"{name}-next")

    turn.touch()
    assert api.wait(server.api.find(f"{name}-next"))["status"] == "done"
    wait_until(
        lambda: api.post("parameter_sweeps/get", {"name": name})["failed_runs"] == [f"{name}-1"],
        what="the second run to fail",
    )
    (tmp_path / "last.dstack.yml").write_text(
        f"type: task\ncommands: ['true']\ntags: {{dstackd-after: {name}-1}}"
    )
    printed = client.cli("apply", "-f", "last.dstack.yml", "-y", status=1)
    assert f"Failed (Run '{name}-1', which it waited for, has failed)" in printed
