"""Repos and files with the unmodified clients, from a git server with TLS to the local fleet."""

import random
import textwrap

import pytest

from tests.support.api import latest, task
from tests.support.clients import CLIENT_VERSIONS, Client
from tests.support.code import (
    AWKWARD_FILES,
    TOKEN,
    GitServer,
    Repository,
    archive,
    digest,
    git,
    read_files,
    upload,
    wrap_git,
    write_files,
)
from tests.support.deployments import Deployment

pytestmark = pytest.mark.xdist_group("code")

LIMIT_MIB = 12


@pytest.fixture(scope="module")
def git_server(tmp_path_factory):
    """Clients and agents alike trust its certificate."""
    with GitServer(tmp_path_factory.mktemp("git"), tls=True) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", wrap_git(server.folder / "bin", f"export GIT_SSL_CAINFO={server.certificate}"))
        server.repo = Repository(server.folder / "model")
        yield server


@pytest.fixture(scope="module")
def server(git_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("code")
    with Deployment.embedded(folder, upload_limit_mib=LIMIT_MIB, log_level="debug") as server:
        yield server
        assert "Traceback" not in server.log()
    # Only now does no file vanish under the reader.
    assert not [path for path, content in read_files(folder).items() if TOKEN.encode() in content]


@pytest.fixture(params=CLIENT_VERSIONS)
def client(request, server, tmp_path):
    return Client(request.param, tmp_path).sign_in(server.url, server.api.token)


def finish(server, name):
    run = server.api.wait(server.api.find(name))
    assert run["status"] == "done", (latest(run), server.api.logs(run))
    return server.api.logs(run).decode()


def test_a_private_repo_with_local_changes_and_files_arrives_exactly(client, server, git_server, tmp_path):
    url, job = f"{git_server.url}/private/model", tmp_path / "job"
    mine = git_server.repo.working_copy(tmp_path / "mine", url)
    git(mine, "config", "user.name", "Zoë")
    write_files(mine, AWKWARD_FILES)
    (mine / "obsolete").unlink()
    write_files(tmp_path / "data", AWKWARD_FILES)
    (tmp_path / "data/hard").hardlink_to(tmp_path / "data/bom.csv")
    commands = ["cd $DSTACK_REPO_DIR", "git config user.name", "git rev-parse HEAD"]
    fields = {"repos": ["mine:repo"], "files": ["data", "data/bom.csv:one.csv"], "working_dir": str(job)}

    assert "OK" in client.cli("init", "--repo", "mine", "--token", TOKEN)
    client.apply({"name": "private", "commands": commands, **fields})

    assert finish(server, "private").split() == ["Zoë", git_server.repo.second]
    assert read_files(job / "repo") == read_files(mine)
    assert read_files(job / "data") == read_files(tmp_path / "data")
    assert (job / "one.csv").read_bytes() == AWKWARD_FILES["bom.csv"]


def test_the_python_api_brings_a_remote_or_a_virtual_repo_and_shows_the_limit(client, server, git_server):
    (client.home / "large").write_bytes(bytes(4 * LIMIT_MIB * 2**20))
    source = """
        import os, sys
        from dstack._internal.core.errors import ServerClientError
        from dstack.api import Client, RemoteRepo, Task, VirtualRepo

        client = Client.from_config()
        virtual = VirtualRepo("made-up")
        virtual.add_file("version", b"virtual")
        for name, repo in {"remote": RemoteRepo.from_url(sys.argv[1], "side"), "virtual": virtual}.items():
            client.repos.init(repo)
            task = Task(name=name, commands=["cat version"])
            client.runs.apply_configuration(task, repo, reserve_ports=False)
        try:
            client.runs.get_run_plan(Task(commands=["true"], files=[os.path.abspath("large")]))
        except ServerClientError as error:
            print(error)
    """
    printed = client.script(textwrap.dedent(source), f"{git_server.url}/public/model")

    assert (finish(server, "remote"), finish(server, "virtual")) == ("side\n", "virtual")
    assert f"limit of {LIMIT_MIB} MiB" in printed


def test_an_upload_may_be_larger_than_any_other_request_but_only_with_a_token(server):
    content = random.Random(0).randbytes(10 * 2**20)
    files = archive({"large": content})
    archives = [{"id": upload(server.api, files).json["id"], "path": "weights"}]

    spec = task("sha256sum weights", name="large") | {"file_archives": archives}
    server.api.post("runs/apply", {"plan": {"run_spec": spec}})

    assert finish(server, "large").split()[0] == digest(content)
    assert upload(server.api.using(token="wrong"), files * 2).status == 403
