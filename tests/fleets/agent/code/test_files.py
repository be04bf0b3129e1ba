"""Uploads on their way to a job without a container."""

import os
import random
import resource
import tempfile
from pathlib import Path

import pytest

from fleets.agent.protocol import PIECE_BYTES, PIECE_WINDOW
from tests.fleets.agent.driver import workload
from tests.support.code import AWKWARD_FILES, archive, read_files, write_files

from .driver import code, failure, output

LARGE = random.Random(0).randbytes(10 * PIECE_BYTES)


def test_files_go_over_the_repo_and_paths_start_at_the_working_folder(link, host, tmp_path):
    files = {"app/conf": archive({"local/a": b"new", "local/c": b"added"}), "../one": archive({"x": b"1"})}
    given = code(host, upload=archive({"conf/a": b"old", "conf/b": b"kept"}), path="app", files=files)

    printed = output(link, "echo $DSTACK_REPO_DIR", code=given, working_dir=f"{tmp_path}/shared/work")

    assert printed == f"{tmp_path}/shared/work/app\n"
    conf = {"work/app/conf/a": b"new", "work/app/conf/b": b"kept", "work/app/conf/c": b"added"}
    assert read_files(tmp_path / "shared") == conf | {"one": b"1"}


def test_files_stay_out_of_the_agents_own_folders(link, host):
    for path in ("../code", "../../common"):
        assert "leads out of the job's own folder" in failure(
            link, code=code(host, files={path: archive({"x": b""})})
        )
    assert not list(host.state_dir.glob("workloads/common"))


def test_a_tilde_is_the_accounts_home(link, host):
    given = code(host, upload=archive({"a": b""}), path="~", if_exists="skip")  # So nothing is written there.
    assert output(link, 'test "$DSTACK_REPO_DIR" = "$HOME" && ls -A', code=given) == ""


def test_what_is_on_the_host_is_never_replaced(link, host, tmp_path):
    shared, own = tmp_path / "shared", {"same": b"1", "edited": b"mine", "folder/x": b"mine"}
    write_files(shared, own)

    def deliver(**files):
        return code(host, files={str(shared): archive({f"top/{name}": text for name, text in files.items()})})

    assert "edited' exists on the host with" in failure(link, code=deliver(a=b"", edited=b"2", z=b""))
    assert "folder' is a folder" in failure(link, code=deliver(folder=b""))
    assert read_files(shared) == own
    output(link, code=deliver(same=b"1", new=b"2"))
    assert read_files(shared) == own | {"new": b"2"}


def test_a_folder_that_is_not_empty_is_an_error_or_is_skipped(link, host, tmp_path):
    shared = tmp_path / "shared"
    for name in ("lost+found", "src"):
        (shared / name).mkdir(parents=True)

    def fields(text, **options):
        given = code(host, upload=archive({"src/a": text}), path=str(shared), **options)
        return {"code": given, "working_dir": f"{shared}/src"}

    assert output(link, "cat a", **fields(b"1")) == "1"
    assert f"'{shared}' exists and is not empty" in failure(link, **fields(b"2"))
    assert output(link, "cat a", **fields(b"3", if_exists="skip")) == "1"


def test_of_jobs_that_race_for_a_folder_on_another_file_system_each_sees_the_whole(link, host):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        files = AWKWARD_FILES | {"large": LARGE}
        given = code(host, upload=archive(files), path=shared, if_exists="skip")
        jobs = [host.assign(workload(f"cd {shared}; find -type f | wc -l", code=given)) for _ in range(3)]
        link.sync()

        assert [link.ended(job)["exit_status"] for job in jobs] == [0] * 3
        assert {int(link.output[job]) for job in jobs} == {len(files)}
        assert read_files(Path(shared)) == files


def stall(link, given):
    """Start a job whose upload stops after three pieces, with a full window."""
    link.pieces_left = 3
    job = link.start(code=given)
    link.read_until(lambda: len(link.received("fetch")) == 3 + PIECE_WINDOW)
    return job


def test_a_download_keeps_to_its_window_delays_no_job_and_goes_on_with_the_next_agent(link, host):
    job = stall(link, code(host, files={"large": archive({"x": LARGE})}))
    assert output(link, "echo other") == "other\n"
    assert len(link.received("fetch")) == 3 + PIECE_WINDOW
    assert link.received("pulling", job)

    link.kill()
    link = host.connect()
    link.sync()

    assert link.ended(job)["exit_status"] == 0
    assert link.received("fetch")[0]["offset"] == 3 * PIECE_BYTES
    assert read_files(host.folder(job) / "work") == {"large": LARGE}
    assert not (host.folder(job) / "code").exists()


def test_a_job_that_waits_for_its_upload_can_be_stopped(link, host):
    job = stall(link, code(host, files={"large": archive({"x": LARGE})}))
    link.desire(job, "stop")
    assert (link.ended(job)["ending"], link.ended(job)["started"]) == ("stopped", False)


@pytest.mark.parametrize(
    ("spoil", "cause"), [(lambda blob: b"", "no longer has"), (lambda blob: blob[::-1], "match its hash")]
)
def test_an_upload_that_is_gone_or_damaged_says_so(link, host, spoil, cause):
    given = code(host, files={"x": archive({"x": LARGE})})
    host.blobs = {digest: spoil(blob) for digest, blob in host.blobs.items()}
    assert cause in failure(link, code=given)


def test_an_upload_that_cannot_be_written_fails_only_its_job(host):
    link = host.connect(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20)))
    assert "File too large" in failure(link, code=code(host, files={"x": archive({"x": LARGE})}))
    assert output(link, "cat x", code=code(host, files={"x": archive({"x": b"small"})})) == "small"


def test_the_host_checks_an_archive_too(link, host):
    message = failure(link, code=code(host, files={"data": archive({"top/../../../escaped": b""})}))
    assert message == "The archive for 'data' is refused: 'top/../../../escaped' is outside its folder."
    assert not [name for _, _, names in os.walk(host.state_dir) for name in names if name == "escaped"]
