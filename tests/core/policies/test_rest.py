import json
import subprocess
from datetime import timedelta
from pathlib import Path

from pytest_django.live_server_helper import LiveServer

from fleets.models import Fleet
from fleets.models.gateways import Gateway
from fleets.models.volumes import Volume
from runs.models import Run
from tests.core.policies.refusals import refusal
from tests.support.clients import Client, client_python
from tests.support.receivers import Receiver, answer, hang, stream

PLACE = {"backend": "aws", "region": "us-east-1"}
FILES = {
    "pool": {"type": "fleet", "nodes": "0..1"},
    "train": {"type": "task", "commands": ["true"]},
    "web": {"type": "service", "commands": ["true"], "port": 80, "gateway": False},
    "data": {"type": "volume", "size": "10GB", **PLACE},
    "gate": {"type": "gateway", "domain": "example.test", **PLACE},
}
APPLY_TWICE = """
import contextlib, sys
from dstack._internal.cli.main import main
for name in sys.argv[1:] * 2:
    sys.argv = ["dstack", "apply", "-d", "-y", "-f", f"{name}.yml"]
    with contextlib.suppress(SystemExit):
        main()
"""


def test_dstacks_own_models_and_client_agree_that_a_second_apply_changes_nothing(
    transactional_db, sky, api, settings, tmp_path
):
    for name, configuration in (FILES | {"friday": FILES["train"]}).items():
        (tmp_path / f"{name}.yml").write_text(json.dumps(configuration | {"name": name}))
    server = LiveServer("127.0.0.1")
    client = Client("0.22.5", tmp_path).sign_in(server.url, api.token)
    command = [client_python(client.version), "-I", Path(__file__).with_name("dstack_service.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=client.environment(), cwd=tmp_path, text=True, **pipes) as process:
        try:
            settings.PLUGIN_URL = f"http://127.0.0.1:{int(process.stdout.readline())}/base/"
            paths = " ".join(f"{name}.yml" for name in [*FILES, *FILES, "friday"])
            output, _ = process.communicate(paths, timeout=300)
        finally:
            process.kill()
            server.stop()
    *repeats, refused = output.split("$\n")[1 + len(FILES) :]
    assert ["Use --force to apply anyway" in text for text in repeats] == [True] * len(FILES), output
    assert "Policy 'rest_plugin' refuses the run. Not on Fridays." in refused
    stored = [
        row.spec
        for rows in (Run.objects, Fleet.objects.listed(), Volume.objects, Gateway.objects)
        for row in rows.all()
    ]
    assert [spec.get("configuration", spec)["tags"] for spec in stored] == [{"marks": "admin-main"}] * 5


def test_the_older_client_keeps_what_a_policy_has_changed(transactional_db, sky, api, use_policies, tmp_path):
    """It plans a gateway or a volume by itself, and deletes one that differs from its file."""
    use_policies(first=lambda proposal: proposal.spec["configuration"].update(tags={"owner": proposal.user}))
    for name, configuration in FILES.items():
        (tmp_path / f"{name}.yml").write_text(json.dumps(configuration | {"name": name}))
    server = LiveServer("127.0.0.1")
    try:
        client = Client("0.20.7", tmp_path).sign_in(server.url, api.token)
        output = client.script(APPLY_TWICE, *FILES)
    finally:
        server.stop()
    assert output.count("Use --force to apply anyway") == len(FILES), output
    assert Gateway.objects.get().spec["tags"] == {"owner": "admin"}


def test_a_service_that_misbehaves_fails_the_call_without_showing_its_url(api, settings, caplog):
    with Receiver() as service:
        settings.PLUGIN_URL = f"{service.url}/credential"
        for respond, seconds, words in [
            (answer(500), 60, "failed: it answered with the status 500"),
            (answer(302, Location=service.url), 60, "the status 302"),
            (answer(body=b"<html>"), 60, "is not JSON"),
            (answer(body=[]), 60, "needs a `spec`"),
            (answer(body={"spec": {}, "error": 1}), 60, "needs a `spec`"),
            (answer(body={"spec": {}}), 60, "its spec is not valid"),
            (answer(body={"error": "No"}), 60, "refuses the run. No."),
            (stream(b"HTTP/1.1 200 OK\r\n\r\n", b" " * 2**16), 60, "too long"),
            (hang, 0.1, "Policy 'rest_plugin' failed: it"),
        ]:
            service.respond, settings.PLUGIN_TIME_LIMIT = respond, timedelta(seconds=seconds)
            message = refusal(api)
            assert words in message
            assert "credential" not in message + caplog.text
