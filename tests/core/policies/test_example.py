"""examples/policy, installed as its README says."""

import json
import subprocess
import sys

import pytest

from tests.core.policies.refusals import refusal
from tests.support.clients import REPOSITORY
from tests.support.command import only_line, up_and_exit
from tests.support.migrated import add_sqlite_database

DAY = 24 * 3600


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    install = ["install", "--quiet", "--no-deps", "--target", folder, REPOSITORY / "examples" / "policy"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, timeout=300)
    return folder


def test_the_example_changes_and_refuses(site, api, settings, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(site)
    settings.PLUGINS = ("house-rules",)
    for wanted, given in {None: DAY, "off": DAY, "3d": DAY, "1h": 3600}.items():
        run = api.submit(max_duration=wanted, tags={"owner": "somebody-else", "team": "vision"})
        configuration = run["run_spec"]["configuration"]
        assert configuration["max_duration"] == given
        assert configuration["tags"] == {"owner": "admin", "team": "vision"}
    assert "cannot be privileged" in refusal(api, privileged=True)
    groups = [{"replicas": 1, "commands": ["serve"], "privileged": True}]
    service = {"configuration": {"type": "service", "port": 80, "groups": groups}}
    assert "cannot be privileged" in api.refused("runs/get_plan", {"run_spec": service}).message
    volume = {"backend": "aws", "region": "us-east-1", "size": "2TB"}
    assert "limited to 1000GB" in api.refused("volumes/create", {"configuration": volume}).message

    (tmp_path / "root.yml").write_text(json.dumps({"type": "task", "commands": ["id"], "privileged": True}))
    add_sqlite_database(tmp_path / "data")
    process = up_and_exit(tmp_path, "root.yml", plugins="house-rules", variables={"PYTHONPATH": str(site)})
    assert process.returncode == 1
    assert "root.yml: Policy 'house-rules' refuses the run" in process.stderr


def test_an_unknown_plugin_stops_the_start(tmp_path):
    assert "'house-rules', which is not installed" in only_line(up_and_exit(tmp_path, plugins="house-rules"))
