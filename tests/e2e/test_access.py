"""Single sign-on in Chromium and by `dstack login`, viewers with the real clients, and trusted proxies."""

import http.client
import re
import shlex
import sys
from urllib.parse import urlencode, urlsplit

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium_page
from tests.support.clients import CLIENT_VERSIONS, REPOSITORY, Client
from tests.support.deployments import Deployment
from tests.support.sso import CLIENT_SECRET, running_provider

pytestmark = pytest.mark.xdist_group("access")

PROXY = "127.0.0.2"
BROWSER = """
import sys, requests
from tests.support.sso import visit
requests.get(visit(sys.argv[1], "s-vic", "vic@other.test"), timeout=120)
"""
READING = """
from dstack.api import Client
client = Client.from_config()
members = client.client.projects.get("main").members
print([(member.user.username, member.project_role.value) for member in members])
[run] = client.runs.list(all=True)
env = client.client.runs.get("main", run.name).run_spec.configuration.env
print(run.name, b"".join(run.logs(replica_num=0)), env.as_dict())
print([fleet.name for fleet in client.client.fleets.list("main")])
try:
    client.client.runs.delete("main", [run.name])
except Exception as error:
    print(error)
"""


class ClientWithBrowser(Client):
    def environment(self):
        script = f"import sys; sys.path.insert(0, {str(REPOSITORY)!r}){BROWSER}"
        return super().environment() | {"BROWSER": shlex.join([sys.executable, "-c", script, "%s"])}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    with running_provider(folder) as provider:
        client = {"oidc_client_id": "confidential", "oidc_client_secret": CLIENT_SECRET}
        deployment = Deployment.embedded(
            folder, oidc_issuer=provider.issuer, oidc_domains="lab.test", trusted_proxies=PROXY, **client
        )
        with deployment:
            provider.register(deployment.url)
            api = deployment.api
            api.post(
                "/api/users/create", {"username": "vic", "global_role": "user", "email": "vic@other.test"}
            )
            api.post(
                "/api/projects/main/add_members", {"members": [{"username": "vic", "project_role": "viewer"}]}
            )
            api.wait(api.submit("echo trained", name="train", env={"KEY": "hush"}))
            yield deployment


def test_a_newcomer_signs_on_makes_a_token_and_revokes_it(server):
    with chromium_page(server.url) as page:
        page.set_default_timeout(120_000)
        page.goto("/admin/core/token/add/")
        page.get_by_role("link", name="Continue with").click()
        page.get_by_label("Subject").fill("s-ann")
        page.get_by_label("E-mail").fill("ann@lab.test")
        page.get_by_role("button", name="Enter").click()

        page.get_by_label("Name").fill("laptop")
        page.get_by_role("button", name="Create").click()
        ann = server.api.using(token=page.locator("td code").inner_text())
        assert ann.post("/api/users/get_my_user")["username"] == "ann"

        page.get_by_role("link", name="Done").click()
        page.get_by_role("link", name="laptop").click()
        page.get_by_role("button", name="Revoke").click()
        page.locator("button[name=confirmed]").click()
        expect(page.get_by_text("Revoked 'laptop' of ann")).to_be_visible(timeout=120_000)
        ann.refused("/api/users/get_my_user", status=403)


@pytest.mark.parametrize("version", CLIENT_VERSIONS)
def test_a_viewer_logs_in_and_reads_with_the_client(server, tmp_path, version):
    said = ClientWithBrowser(version, tmp_path).cli("login", "--url", server.url, "-y")
    assert "Logged in as vic" in said

    client = Client(version, tmp_path)
    token = re.search(r"token: '?(\w+)", (tmp_path / ".dstack" / "config.yml").read_text())[1]
    client.cli("project", "add", "--name", "main", "--url", server.url, "--token", token, "-y")
    assert re.search(r"train .* exited \(0\)", client.cli("ps", "-a"))
    members, run, fleets, refusal = client.script(READING).splitlines()
    assert members == "[('admin', 'admin'), ('vic', 'user')]"
    assert re.fullmatch(r"train b'trained.*' \{'KEY': '\(hidden\)'\}", run)
    assert (fleets, "is denied" in refusal) == ("['local']", True)


def test_only_a_trusted_proxy_says_where_an_attempt_came_from(server):
    def attempt(peer):
        connection = http.client.HTTPConnection(
            urlsplit(server.url).netloc, timeout=120, source_address=(peer, 0)
        )
        form = {"username": "admin", "password": "wrong", "csrfmiddlewaretoken": "a" * 32}
        headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Cookie": f"dstackd_csrf={'a' * 32}",
            "X-Forwarded-For": "192.0.2.66, 192.0.2.1",
        }
        connection.request("POST", "/admin/login/", urlencode(form), headers)
        assert connection.getresponse().status == 200
        connection.close()
        return server.api.events(ascending=False)[0]

    assert attempt(PROXY) == "Sign-in from 192.0.2.1 failed"
    assert attempt("127.0.0.3") == "Sign-in from 127.0.0.3 failed"
