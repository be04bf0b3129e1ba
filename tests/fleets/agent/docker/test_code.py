import io
import tarfile

import pytest

from fleets.agent.docker.engine import Engine
from fleets.agent.docker.naming import container_path
from fleets.agent.polling import deadline_in
from tests.fleets.agent.code.driver import clone, code
from tests.support.code import AWKWARD_FILES, GitServer, Repository, archive, member, read_files, write_files


@pytest.fixture
def owners(docker, monkeypatch):
    """Of all that is under a path in a job's container."""
    monkeypatch.setenv("DOCKER_HOST", docker.engine.docker_host)

    def read(job, path):
        reply = Engine().open("GET", f"{container_path(job)}/archive", {"path": path})
        with tarfile.open(fileobj=io.BytesIO(reply.read_all(deadline_in(30)))) as tar:
            return {each.name: (each.uid, each.gid) for each in tar}

    return read


@pytest.mark.parametrize(("user", "owner"), [("nobody", (65534, 65534)), ("12:34", (12, 34))])
def test_code_and_the_folders_made_for_it_belong_to_the_jobs_user(docker, host, owners, user, owner):
    files = {"/new/deep/one": archive({"x": b"1"}), "/etc": archive({"top/added": b"2"})}
    given = code(host, upload=archive({"src/a": b"a"}), path="..", files=files)

    job = docker.hold(
        "echo $DSTACK_REPO_DIR; cat a /new/deep/one /etc/added; echo ready; sleep 600",
        code=given,
        user=user,
        working_dir="/repo/src",
    )

    assert docker.link.output[job] == b"/repo\na12ready\n"
    assert owners(job, "/repo") == dict.fromkeys(["repo", "repo/src", "repo/src/a"], owner)
    assert owners(job, "/new") == dict.fromkeys(["new", "new/deep", "new/deep/one"], owner)
    assert [owners(job, "/etc")[name] for name in ("etc", "etc/added")] == [(0, 0), owner]


def test_a_clone_lands_in_the_containers_home_with_its_links(docker, host, tmp_path):
    Repository(tmp_path / "model")
    link = member("top/link", tarfile.SYMTYPE, linkname="file")
    files = {"~/model/version": archive({"v": b"mine "}), "~/data": archive({"top/file": b"linked"}, link)}
    with GitServer(tmp_path) as server:
        given = code(host, clone=clone(f"{server.url}/public/model"), path="~/model", files=files)
        printed = docker.output("cd /root; cat model/.git/HEAD model/version data/link", code=given)
    assert printed == "ref: refs/heads/main\nmine linked"


def test_a_file_replaces_a_link_and_not_what_that_points_to(docker, host):
    links = (
        member(f"top/{name}", tarfile.SYMTYPE, linkname=to) for name, to in [("soft", "d/a"), ("way", "d")]
    )
    files = {
        "/x": archive({"top/d/a": b"1"}, *links),
        "/x/soft": archive({"f": b"2"}),
        "/x/way": archive({"top/b": b"3"}),
    }
    assert docker.output("cd /x; cat d/a soft d/b", code=code(host, files=files)) == "123"


def test_on_a_mount_the_repo_is_put_once_and_then_refused_or_skipped(docker, host, tmp_path):
    mounts = [{"source": str(tmp_path / "disk"), "target": "/mnt/disk"}]
    (tmp_path / "disk/lost+found").mkdir(parents=True)

    def fields(files, **options):
        return {"code": code(host, upload=archive(files), path="/mnt/disk", **options), "mounts": mounts}

    docker.output(**fields(AWKWARD_FILES))
    assert "'/mnt/disk' exists and is not empty" in docker.failure("failed_to_start", **fields({"b": b""}))
    docker.output(**fields({"c": b""}, if_exists="skip"))
    assert read_files(tmp_path / "disk") == AWKWARD_FILES


def test_code_that_cannot_be_put_names_the_path_and_removes_no_folder(docker, host, tmp_path):
    write_files(tmp_path / "disk", {"results/kept": b"1"})
    mounts = [{"source": str(tmp_path / "disk"), "target": "/disk"}]

    def failure(**fields):
        return docker.failure("failed_to_start", code=code(host, **fields), mounts=mounts)

    assert "'/' exists and is not empty" in failure(upload=archive({"a": b""}))
    assert "'/etc/passwd' is not a folder" in failure(files={"/etc/passwd/x": archive({"a": b""})})
    assert "in '/disk/results': " in failure(files={"/disk/results": archive({"a": b""})})
    assert read_files(tmp_path / "disk") == {"results/kept": b"1"}


def test_a_job_stopped_while_it_waits_for_its_code_leaves_no_container(docker, host):
    docker.link.pieces_left = 0
    job = docker.start(code=code(host, files={"/x": archive({"a": b""})}))
    docker.link.wait_for("fetch")

    docker.link.desire(job, "kill")

    assert docker.link.ended(job)["ending"] == "stopped"
    assert job not in docker.containers()
