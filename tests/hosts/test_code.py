"""A repo that is private behind a real SSH server, cloned on an SSH host."""

import pytest

from tests.hosts.marks import patient
from tests.support.api import latest
from tests.support.clients import CLIENT_VERSIONS, Client
from tests.support.code import Repository, archive, git, upload, wrap_git
from tests.support.fleets import SMALL

pytestmark = patient


@pytest.fixture
def origin(lab, tmp_path):
    """A host that only its own key opens, with the repo at `url`."""
    host = lab.host(key_type="ed25519")
    host.repo = Repository(tmp_path / "model")
    git(host.repo.folder, "bundle", "create", "--quiet", host.tmp / "bundle", "--all")
    path = f"{host.machine.inside(host.home)}/model.git"
    host.run("git", "clone", "--quiet", "--bare", f"{host.machine.inside(host.tmp)}/bundle", path)
    host.url = f"ssh://{host.user}@{host.address}:{host.port}{path}"
    return host


def test_a_repo_is_cloned_with_the_users_key_and_no_other(
    server, api, fleet, lab, origin, tmp_path, monkeypatch
):
    host = lab.host()
    (host.home / ".ssh").mkdir()
    (host.home / ".ssh/id_ed25519").write_text(origin.key.private)
    (host.home / ".ssh/id_ed25519").chmod(0o600)
    for path in (host.home / ".ssh", host.home / ".ssh/id_ed25519"):
        host.machine.give_to_user(path)
    fleet.start(host)
    # The client would first try the same host on HTTPS.
    monkeypatch.setenv("PATH", wrap_git(tmp_path / "bin", "export GIT_ALLOW_PROTOCOL=ssh"))
    client = Client(CLIENT_VERSIONS[0], tmp_path).sign_in(server.url, api.token, api.project)
    repos = [{"url": origin.url, "hash": origin.repo.first}]

    configuration = {"name": "keyed", "commands": ["cat version"], "repos": repos, "resources": SMALL}
    client.apply(configuration, "--git-identity", str(origin.key.path))

    run = api.wait(api.find("keyed"))
    assert api.logs(run) == b"first\n", latest(run)

    def rerun(private_key, **fields):
        (repo,) = api.post("repos/list")
        api.post("repos/init", repo | {"repo_creds": {"clone_url": origin.url, "private_key": private_key}})
        return api.wait(api.post("runs/apply", {"plan": {"run_spec": run["run_spec"] | fields}}))

    message = latest(rerun(lab.new_key().private))["termination_reason_message"]
    assert "Permission denied (publickey). The git credentials were refused" in message
    files = [{"id": upload(api, archive({"x": b"y" * 2**21})).json["id"], "path": "version"}]
    from_windows = origin.key.private.replace("\n", "\r\n").strip()
    assert api.logs(rerun(from_windows, file_archives=files)) == b"y" * 2**21
