"""A real server, with another package's backend on its path."""

import json
import re
import subprocess

from tests.support.clients import CLIENT_VERSIONS, REPOSITORY, Client
from tests.support.clouds import STAND_INS, publish_catalogue
from tests.support.deployments import DSTACKD, TOKEN, Deployment
from tests.support.feeds import serve_catalogue

ROW = "big,mars-1,8.0,16,128.0,4,H100,80.0,False,500,nvidia,,x86,{}"
TOY = {"type": "vultr", "creds": {"type": "api_key", "api_key": "the-right-key"}}

CLIENT_SCRIPT = """
from dstack._internal.core.errors import BackendInvalidCredentialsError
from dstack._internal.core.models.backends.base import BackendType
from dstack._internal.core.models.runs import RunSpec
from dstack.api import Client, Task

client = Client.from_config()
backends = client.client.backends
config = backends.update("lab", backends.config_info("lab", BackendType.VULTR))
config.creds.api_key = "wrong"
try:
    backends.update("lab", config)
except BackendInvalidCredentialsError:
    print("refused")
print(*(backend.name for backend in client.backends.list()))
[row] = client.client.gpus.list_gpus("lab", RunSpec(configuration=Task(commands=[":"])), ["backend"])
print(row.name, row.price.min, *row.regions)
"""


def test_a_server_needs_nothing_of_clouds_until_a_file_gives_it_a_backend(tmp_path):
    def configure(*backends):
        (tmp_path / "config.yml").write_text(
            json.dumps({"projects": [{"name": "lab", "backends": backends}]})
        )

    def run(*arguments):
        command = [DSTACKD, "backend", *arguments]
        return subprocess.run(command, env=plain, cwd=tmp_path, capture_output=True, text=True, timeout=90)

    def sdks():
        return set(re.findall(r"^import time:.*\| +(boto3|botocore|google)\b", server.log(), re.MULTILINE))

    publish_catalogue(tmp_path / "feed", "vultr", [ROW])
    configure({"type": "azure"}, {"type": "cudo"})
    with serve_catalogue(tmp_path / "feed") as feed:
        server = Deployment.embedded(tmp_path, catalogue_url=feed.url, local_blocks=0)
        server.commands["up"] += ["--config", "config.yml"]
        plain = server.environment | {"PYTHONPATH": str(REPOSITORY / "tests/standins/plugin")}
        server.environment = plain | {"PYTHONPROFILEIMPORTTIME": "1"}
        with server:
            api = server.api.using(project="lab")
            assert "no backend 'azure'" in server.log()
            assert "'cudo' cannot be loaded" in server.log()
            assert api.post("/api/backends/list_types") == sorted([*STAND_INS, "cudo", "vultr"])
            assert api.plan()["job_plans"][0]["offers"] == []
            assert (sdks(), feed.asked) == (set(), [])

            configure(TOY)
            assert run("apply", "config.yml").returncode == 0
            check = run("check", "--project", "lab", "vultr")
            assert (check.returncode, "Available: 1 of 1" in check.stdout) == (0, True), check
            client = Client(CLIENT_VERSIONS[0], tmp_path).sign_in(server.url, TOKEN, "lab")
            assert client.script(CLIENT_SCRIPT).splitlines() == ["refused", "vultr", "H100 2.0 mars-1"]
            assert {path.split("/")[1] for path in feed.asked} == {"vultr"}
            assert sdks() == set()

            api.refused("backends/create", {"type": "aws"}, status=422)
            assert "botocore" in sdks()  # So they do show, once they are loaded.
