from uuid import uuid4

from tests.e2e.test_cli import get_run, row
from tests.support.api import task
from tests.support.clients import Client, version_for
from tests.support.waiting import wait_until


def test_the_client_follows_a_pipeline_with_a_parameter_sweep_in_it(server, tmp_path):
    api, name, gate = server.api, f"after-{uuid4().hex[:8]}", tmp_path / "gate"
    client = Client(version_for(server), tmp_path).sign_in(server.url, api.token)
    api.submit(f"until [ -e {gate} ]; do sleep 0.1; done", name=name)
    spec = task("exit $STATUS", tags={"dstackd-after": name})
    envs = [{"STATUS": 0}, {"STATUS": 1}]
    api.post("parameter_sweeps/submit", {"name": name, "run_spec": spec, "envs": envs, "max_running": 1})

    client.apply({"name": f"{name}-next", "commands": ["true"], "tags": {"dstackd-after": f"{name}-0"}})
    assert f"waiting: run '{name}-0' is not done yet" in row(client.cli("ps"), f"{name}-next")

    gate.touch()
    assert api.wait(get_run(server, f"{name}-next"))["status"] == "done"
    wait_until(
        lambda: api.post("parameter_sweeps/get", {"name": name})["failed_runs"] == [f"{name}-1"],
        what="the second run to fail",
    )
    (tmp_path / "last.dstack.yml").write_text(
        f"type: task\ncommands: ['true']\ntags: {{dstackd-after: {name}-1}}"
    )
    printed = client.cli("apply", "-f", "last.dstack.yml", "-y", status=1)
    assert f"Failed (Run '{name}-1', which it waited for, has failed)" in printed
