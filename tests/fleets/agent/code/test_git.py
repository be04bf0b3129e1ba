import os

import psutil
import pytest

from tests.fleets.agent.driver import is_gone
from tests.support.code import (
    AWKWARD_FILES,
    TOKEN,
    GitServer,
    Repository,
    commit,
    git,
    read_files,
    wrap_git,
    write_files,
)
from tests.support.waiting import wait_until

from .driver import clone, code, failure, output


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with GitServer(tmp_path_factory.mktemp("git")) as server:
        yield server


@pytest.fixture(scope="module")
def repo(server):
    return Repository(server.folder / "model")


@pytest.fixture
def cloning(host, server, repo):
    def build(area="public", name="model", upload=None, **fields):
        return code(host, clone=clone(f"{server.url}/{area}/{name}", **fields), upload=upload)

    return build


def test_the_branch_and_the_commit_are_checked_out(link, repo, cloning):
    def state(**fields):
        script = (
            "cat version; git branch --show-current; git branch -r --no-color | grep -v HEAD; git status -s"
        )
        return output(link, script, code=cloning(**fields)).split()

    assert state() == ["second", "main", "origin/main"]
    assert state(branch="side") == ["side", "side", "origin/side"]
    everything = state(branch="main", commit=repo.first, single_branch=False)
    assert everything == ["first", "main", "origin/main", "origin/side"]
    assert state(commit=repo.side) == ["side", "origin/main"]
    assert state(commit=repo.side[:8])[0] == "side"
    assert state(branch="merged-and-deleted", commit=repo.first) == [
        "first",
        "merged-and-deleted",
        "origin/main",
    ]


def test_the_users_name_and_address_are_set(link, cloning):
    given = cloning(user_name='-Zoë "Z" $(x)', user_email="zoe@example.com")
    printed = output(link, "git config user.name; git config user.email", code=given)
    assert printed == '-Zoë "Z" $(x)\nzoe@example.com\n'


@pytest.mark.parametrize("style", ["diff.noprefix=false", "diff.noprefix=true", "diff.mnemonicPrefix=true"])
def test_a_diff_arrives_exactly(link, host, repo, cloning, tmp_path, style):
    mine = repo.working_copy(tmp_path / "mine", "nowhere")
    write_files(mine, AWKWARD_FILES)
    (mine / "obsolete").rename(mine / "renamed")
    (mine / "version").chmod(0o755)
    git(mine, "add", "--all")
    diff = git(mine, "-c", style, "diff", "--binary", repo.second)

    job = link.start("test -x version", code=cloning(upload=diff))

    assert link.ended(job)["exit_status"] == 0, link.ended(job)
    assert read_files(host.folder(job) / "work") == read_files(mine)


def test_a_diff_without_context_or_with_only_a_bare_rename_arrives(link, server, cloning):
    mine = Repository(server.folder / "odd").folder
    commit(mine, {"lines": b"1\n2\n3\n"})
    git(mine, "mv", "obsolete", "renamed")
    (mine / "lines").write_bytes(b"1\nnew\n2\n3\n")
    renaming = git(mine, "-c", "diff.noprefix=true", "diff", "--cached")
    inserting = git(mine, "-c", "diff.context=0", "diff")

    assert output(link, "cat renamed", code=cloning(name="odd", upload=renaming)) == "old\n"
    assert output(link, "cat lines", code=cloning(name="odd", upload=inserting)) == "1\nnew\n2\n3\n"


def test_a_diff_adds_moves_and_removes_submodules(link, server, repo, cloning):
    outer = Repository(server.folder / "parent").folder

    def stage(**commits):
        git(outer, "rm", "--quiet", "--cached", "--ignore-unmatch", "moved", "removed")
        for name, revision in commits.items():
            git(outer, "update-index", "--add", "--cacheinfo", f"160000,{revision},{name}")
        entries = (f'[submodule "{name}"]\npath = {name}\nurl = ../model\n' for name in commits)
        (outer / ".gitmodules").write_text("".join(entries))
        git(outer, "add", ".gitmodules")

    stage(moved=repo.first, removed=repo.first)
    git(outer, "commit", "--quiet", "--message", "Add submodules")
    stage(moved=repo.second, added=repo.side)
    given = cloning(name="parent", upload=git(outer, "diff", "--cached"))

    assert output(link, "grep . */version | cat", code=given) == "added/version:side\nmoved/version:second\n"


STALE_DIFF = b"diff --git a/version b/version\n--- a/version\n+++ b/version\n@@ -1 +1 @@\n-other\n+mine\n"
NEW_FILE = b"diff --git a/%b b/%b\nnew file mode 100644\n"
ESCAPING_DIFF = NEW_FILE % (b"../x", b"../x") + b"--- /dev/null\n+++ b/../x\n@@ -0,0 +1 @@\n+x\n"
BOMB = NEW_FILE % (b"x", b"x") + b"GIT binary patch\nliteral 9000000000\nHcmV?d00001\n\n"
FAILURES = {
    "a bad commit": ({"commit": "deadbeef" * 5}, f"The commit {'deadbeef' * 5} is not in 'http:"),
    "a bad branch": ({"branch": "nope"}, "Remote branch nope not found"),
    "a bad address": ({"name": "nothing"}, "nothing/' not found"),
    "an empty repo": ({"name": "empty"}, "it is empty"),
    "no token": ({"area": "private"}, "credentials were refused"),
    "a wrong token": ({"area": "private", "token": "hush"}, "No such token: ***; Authentication failed"),
    "a stale diff": ({"upload": STALE_DIFF}, "does not apply: patch failed: version:1"),
    "junk for a diff": ({"upload": b"junk"}, "does not apply: No valid patches"),
    "a diff that points outside": ({"upload": ESCAPING_DIFF}, "invalid path '../x'"),
    "a bomb in a diff": ({"upload": BOMB}, "more than 1 GiB"),
}


def test_a_failure_names_its_cause(link, server, cloning):
    git(server.folder, "init", "--quiet", "empty")
    for fields, cause in FAILURES.values():
        assert cause in failure(link, code=cloning(**fields))


def test_a_token_reaches_no_argument_list_variable_or_file(host, cloning, tmp_path):
    path = wrap_git(tmp_path / "bin", f'{{ echo "$@"; env; }} >>{tmp_path}/calls')
    link = host.connect(env={"PATH": path})

    printed = output(link, "cat version; env; ls -l /proc/$PPID/fd", code=cloning("private", token=TOKEN))

    assert "second" in printed
    assert TOKEN not in printed
    assert "/secret" not in printed
    assert "clone" in (tmp_path / "calls").read_text()
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ]


def test_the_host_accounts_own_settings_and_credentials_are_not_used(host, server, cloning, tmp_path):
    helper = f'[credential]\nhelper = "!echo username=me; echo password={TOKEN}; :"\n'
    own = {".gitconfig": helper, ".netrc": f"machine 127.0.0.1 login me password {TOKEN}\n"}
    write_files(tmp_path / "home", {name: text.encode() for name, text in own.items()})
    variables = {"HOME": f"{tmp_path}/home", "GIT_CONFIG_GLOBAL": f"{tmp_path}/home/.gitconfig"}
    link = host.connect(env={"PATH": os.environ["PATH"], **variables})

    assert "credentials were refused" in failure(link, code=cloning("private"))


def test_submodules_are_cloned_and_only_the_repos_own_server_gets_the_token(link, server, repo, cloning):
    outer = Repository(server.folder / "outer").folder

    def point_at(url):
        git(outer, "update-index", "--add", "--cacheinfo", f"160000,{repo.first},inner")
        (outer / "inner").mkdir(exist_ok=True)
        commit(outer, {".gitmodules": f'[submodule "inner"]\npath = inner\nurl = {url}\n'.encode()})
        return cloning("private", "outer", token=TOKEN)

    assert output(link, "cd inner; git status -s; cat version", code=point_at("../model")) == "first\n"
    with GitServer(server.folder) as other:
        assert "Cannot clone" in failure(link, code=point_at(f"{other.url}/private/model"))
        assert other.passwords == {""}


def test_a_host_without_git_says_so(host, cloning, tmp_path):
    link = host.connect(env={"PATH": str(tmp_path)})
    assert "the host has no `git`" in failure(link, code=cloning())


def test_a_clone_that_hangs_can_be_stopped_and_leaves_no_process(link, host, server, cloning):
    job = link.start(code=cloning("stuck"))
    wait_until(server.is_stuck.is_set)
    processes = psutil.process_iter(["cwd"])
    gits = [each for each in processes if (each.info["cwd"] or "").startswith(str(host.folder(job) / "code"))]

    link.desire(job, "stop")

    assert link.ended(job)["ending"] == "stopped"
    assert gits
    wait_until(lambda: all(map(is_gone, gits)))
