"""What no other test calls: the rest of the clients' routes, the long poll, and the API's own page."""

from uuid import uuid4

import pytest
from playwright.sync_api import expect

from tests.e2e.conftest import MODES
from tests.support.browser import chromium_page
from tests.support.clients import Client, version_for

embedded_only = pytest.mark.parametrize("shared_server", MODES[:1], indirect=True)

THE_REST = """
import sys
from dstack._internal.core import errors
from dstack._internal.core.models.fleets import FleetSpec
from dstack._internal.core.models.repos.virtual import VirtualRepoInfo
from dstack.api.server import APIClient

url, token, name = sys.argv[1:]
api = APIClient(url, token)
api.projects.create(name)

api.repos.init(name, "code", VirtualRepoInfo())
assert [repo.repo_id for repo in api.repos.list(name)] == [api.repos.get(name, "code").repo_id] == ["code"]
api.repos.delete(name, ["code"])
assert api.repos.list(name) == api.volumes.list(name) == api.gateways.list(name) == []
assert {"aws", "gcp"} <= {kind.value for kind in api.backends.list_backend_types()}

if hasattr(api.fleets, "create"):
    spec = FleetSpec(configuration={"name": "pool", "nodes": "0..1"}, profile={"name": "default"})
    assert api.fleets.create(name, spec).name == "pool"
    try:
        api.fleets.create(name, spec)
    except errors.ResourceExistsError as error:
        print(error)
"""


def test_the_clients_other_calls_work(server, tmp_path):
    version, name = version_for(server), f"rest-{uuid4().hex[:8]}"
    printed = Client(version, tmp_path).script(THE_REST, server.url, server.api.token, name)
    assert ("Fleet 'pool' exists already" in printed) == (version == "0.20.7")


@embedded_only
def test_the_cli_says_why_presets_are_left_out(server, tmp_path):
    client = Client("0.22.5", tmp_path).sign_in(server.url, server.api.token)

    assert "does not support the preset registry" in client.cli("preset", "pull", "main/chat", status=1)


def test_waiting_follows_a_run_to_its_end(server):
    seen = [server.api.submit("exit 3")]
    while seen[-1]["status"] != "failed":
        body = {"id": seen[-1]["id"], "version": seen[-1]["version"], "timeout": 50}
        seen.append(server.api.post("runs/wait", body))
        assert seen[-1]["version"] > seen[-2]["version"]
    assert seen[-1]["latest_job_submission"]["exit_status"] == 3


@embedded_only
def test_a_route_is_read_and_tried_on_the_apis_page(server):
    with chromium_page(server.url) as page:
        page.set_default_timeout(120_000)
        page.goto("/api/docs")
        page.get_by_placeholder("Filter by tag").fill("fleets")
        page.locator(".btn.authorize").click()
        page.locator("#auth-bearer-value").fill(server.api.token)
        page.locator(".modal-ux .btn.authorize").click()
        page.locator(".modal-ux .btn-done").click()

        route = page.locator("#operations-fleets-project_fleets_list")
        route.get_by_text("List the project's fleets").click()
        route.get_by_role("button", name="Try it out").click()
        route.get_by_role("button", name="Execute").click()

        expect(route.locator(".live-responses-table")).to_contain_text('"name": "local"', timeout=120_000)
        expect(page.locator(".errors-wrapper")).to_have_count(0)
