import json
import logging
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from uuid import uuid4

import pytest
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from fleets.agent.protocol import PIECE_BYTES
from fleets.blobs import read_piece
from fleets.models import Blob, BlobPiece
from runs.models import RepoLogin, Upload
from runs.repos import prune_logins
from runs.uploads import prune_uploads
from tests.core.api.rows import everything_stored
from tests.support.api import latest, task
from tests.support.code import TOKEN, archive, digest, upload
from tests.support.passes import schedule_project

FILES = archive({"data/large": b"abc" * PIECE_BYTES})
DIFF = b"diff --git a/x b/x\n"
REMOTE = {"repo_type": "remote", "repo_name": "model"}
CREDS = {"clone_url": "https://git.test/model", "private_key": None, "oauth_token": TOKEN}
KEPT_FOR = timedelta(days=1)
LONG_AFTER = KEPT_FOR + timedelta(minutes=1)


def init(api, **creds):
    return api.request("repos/init", {"repo_id": "model", "repo_info": REMOTE, "repo_creds": CREDS | creds})


def creds_of(api):
    return api.post("repos/get", {"repo_id": "model", "include_creds": True})["repo_creds"]


def with_repo(spec=None, diff=None, **data):
    fields = {"repo_id": "model", "repo_data": REMOTE | data, "repo_code_hash": diff and digest(diff)}
    return (spec or task()) | fields


def with_files(archive_id, spec=None, path="data"):
    return (spec or task()) | {"file_archives": [{"id": archive_id, "path": path}]}


def submit(api, spec):
    return api.post("runs/apply", {"plan": {"run_spec": spec}})


def refusal(api, spec):
    return api.refused("runs/apply", {"plan": {"run_spec": spec}}).message


def test_an_upload_is_stored_once_in_pieces_and_each_user_has_their_own_id(api, api_as):
    ids = [upload(user, FILES).json["id"] for user in (api, api, api_as("ann"))]

    assert ids[0] == ids[1] != ids[2]
    assert api.post("/api/files/get_archive_by_hash", {"hash": digest(FILES)})["id"] == ids[0]
    assert (Blob.objects.count(), BlobPiece.objects.count()) == (1, 4)
    assert b"".join(read_piece(digest(FILES), number * PIECE_BYTES) for number in range(5)) == FILES


def test_an_upload_that_broke_off_is_completed_by_the_next(api):
    upload(api, FILES)
    BlobPiece.objects.filter(offset__gt=0).delete()
    Blob.objects.update(is_whole=False)
    upload(api, FILES)
    assert BlobPiece.objects.count() == 4


def test_knowing_an_id_or_a_hash_gives_nothing_of_anothers_upload(api, api_as):
    ann, archive_id = api_as("ann", "user"), upload(api, FILES).json["id"]

    assert (
        ann.refused("/api/files/get_archive_by_hash", {"hash": digest(FILES)}).code == "resource_not_exists"
    )
    assert "not the SHA-256" in upload(ann, archive({"x": b""}), name=digest(FILES)).message
    assert "no archive" in ann.refused("runs/get_plan", {"run_spec": with_files(archive_id)}).message
    assert "no archive" in refusal(ann, with_files(archive_id))
    assert "not uploaded the code" in refusal(ann, task() | {"repo_code_hash": digest(FILES)})


def test_another_member_can_change_the_priority_of_a_run_with_code(api, api_as):
    init(api)
    spec = submit(api, with_files(upload(api, FILES).json["id"], with_repo()))["run_spec"]
    spec["configuration"]["priority"] = 5
    ann = api_as("ann", "user")

    assert ann.post("runs/get_plan", {"run_spec": spec})["action"] == "update"
    assert ann.post("runs/apply", {"plan": {"run_spec": spec}, "force": True})["deployment_num"] == 1


def test_a_bad_upload_is_refused_and_not_stored(api, settings):
    settings.UPLOAD_LIMIT_MIB = 1
    init(api)

    assert "limit of 1 MiB" in upload(api, bytes(2**20 + 1), repo="model").message
    assert "'../x' is outside" in upload(api, archive({"../x": b""})).message
    assert "'/x' is outside" in upload(api, archive({"/x": b""}), repo="none").message
    assert upload(api, DIFF, repo="other").code == "repo_does_not_exist"
    assert not Blob.objects.exists()
    assert upload(api, bytes(2**20), repo="model").status == 200


def test_credentials_are_each_users_own_and_reach_only_the_host(api, api_as, estate, caplog):
    caplog.set_level(logging.DEBUG)
    estate.add_host()
    ann = api_as("ann", "user")
    init(ann)
    run = submit(ann, with_repo())
    estate.settle()

    assert (creds_of(ann), creds_of(api)) == (CREDS, None)
    assert "Run `dstack init`" in refusal(api, with_repo())
    init(api, clone_url="https://elsewhere.test/model", oauth_token=None)
    assert creds_of(ann) == CREDS
    assert estate.workload(run)["code"]["repo"]["clone"]["token"] == TOKEN
    replies = [
        api.get(run),
        api.events(),
        ann.post("repos/list"),
        ann.post("repos/get", {"repo_id": "model"}),
    ]
    assert TOKEN not in json.dumps(replies) + str(everything_stored()) + caplog.text


@pytest.mark.parametrize(
    ("creds", "cause"),
    [
        ({"clone_url": "file:///home/other/secrets"}, "must look like"),
        ({"clone_url": "ext::sh -c id"}, "must look like"),
        ({"clone_url": "ssh://-oProxyCommand=id/x"}, "must look like"),
        ({"clone_url": "https://[:::]/x"}, "must look like"),
        ({"clone_url": f"https://me:{TOKEN}@git.test/model"}, "not in the address"),
        ({"clone_url": "ssh://git@git.test/model", "oauth_token": None}, "needs a `private_key`"),
        ({"oauth_token": f"{TOKEN}\nhost=other"}, "line break"),
        ({"oauth_token": TOKEN * 2000}, "over the limit"),
    ],
)
def test_bad_credentials_are_refused_without_being_shown(api, creds, cause):
    message = init(api, **creds).message
    assert cause in message
    assert TOKEN not in message


REFUSED = {
    "an option for a commit": (with_repo(repo_hash="--upload-pack=id"), "is not the hash of a commit"),
    "an option for a branch": (with_repo(repo_branch="-x"), "cannot be the name of a branch"),
    "a token in the address": (with_repo(task(repos=[{"url": f"https://{TOKEN}@h/r"}])), "holds a login"),
    "a password in the address": (with_repo(task(repos=[{"url": "https://a:b@h/r"}])), "holds a login"),
    "a diff that was not uploaded": (with_repo(diff=DIFF), "not uploaded the code"),
    "another user's home": (with_files(str(uuid4()), path="~bob/x"), "another user's home"),
}


@pytest.mark.parametrize(("spec", "cause"), REFUSED.values(), ids=REFUSED)
def test_code_that_cannot_be_had_is_refused(api, spec, cause):
    init(api)
    assert cause in refusal(api, spec)


def test_the_workload_says_what_to_put_where(api, estate):
    estate.add_host(blocks=4, docker=True, disk_gb=1000)
    estate.add_host("plain", blocks=4)
    init(api)
    upload(api, DIFF, repo="model")
    revision = {"repo_branch": "b", "repo_hash": "abcd", "repo_config_name": "N", "repo_config_email": "e"}
    mapping = {"url": "https://team@git.test/model", "path": "~/m", "if_exists": "skip"}
    dev = {"configuration": {"type": "dev-environment", "repos": [mapping], "fleets": ["rack"]}}
    specs = [
        with_files(upload(api, FILES).json["id"], with_repo(dev, DIFF, **revision)),
        *(with_repo(task(fleets=[fleet])) | {"repo_code_hash": digest(b"")} for fleet in ("rack", "plain")),
        task(repos=["."])
        | {"repo_id": "none", "repo_data": {"repo_type": "virtual"}, "configuration_path": "f"},
    ]
    runs = [submit(api, spec) for spec in specs]
    estate.settle()
    whole, in_container, on_host, no_repo = (estate.workload(run)["code"] for run in runs)

    login = {"url": CREDS["clone_url"], "token": TOKEN, "private_key": None}
    wanted = {"branch": "b", "commit": "abcd", "single_branch": False, "user_name": "N", "user_email": "e"}
    diff, files = ({"hash": digest(content), "size": len(content)} for content in (DIFF, FILES))
    assert whole == {
        "repo": {"path": "~/m", "if_exists": "skip", "clone": login | wanted, "upload": diff},
        "archives": [{"path": "data", "upload": files}],
    }
    assert (in_container["repo"]["path"], on_host["repo"]["path"]) == ("/workflow", ".")
    assert (on_host["repo"]["clone"]["single_branch"], on_host["repo"]["upload"]) == (True, None)
    assert no_repo is None


def test_code_costs_a_scheduling_pass_two_queries_however_many_runs_have_it(api, estate, project):
    estate.add_host(blocks=16, cpus=64, memory_gb=512, disk_gb=5000)
    init(api)
    spec = with_files(upload(api, FILES).json["id"], with_repo())

    def queries(spec, runs):
        for _ in range(runs):
            submit(api, spec)
        with CaptureQueriesContext(connection) as captured:
            schedule_project(project.id, now=estate.now)
        return len(captured)

    queries(task(), 1)
    assert queries(spec, 2) == queries(spec, 5) == queries(task(), 2) + 2


def test_a_retry_finds_its_code_and_the_latest_credentials_and_then_the_code_is_pruned(api, estate):
    estate.add_host()
    init(api)
    upload(api, archive({"unused": b""}))
    run = submit(api, with_files(upload(api, FILES).json["id"], with_repo(task(name="train", retry=True))))
    estate.start(run)
    prune_uploads(now=estate.now)
    assert Blob.objects.count() == 2

    estate.skip(seconds=LONG_AFTER.total_seconds())
    prune_uploads(now=estate.now)
    assert "Stop 'train' first" in api.refused("repos/delete", {"repos_ids": ["model"]}).message
    init(api, oauth_token="renewed")
    estate.end(run, exit_status=1)
    estate.skip(minutes=1)

    assert latest(api.get(run))["submission_num"] == 1
    assert estate.workload(run)["code"]["repo"]["clone"]["token"] == "renewed"
    estate.end(run)
    prune_uploads(now=estate.now)
    assert [blob.hash for blob in Blob.objects.all()] == [digest(FILES)]
    prune_uploads(now=estate.now + LONG_AFTER)
    assert not BlobPiece.objects.exists()
    api.post("repos/delete", {"repos_ids": ["model"]})
    assert not RepoLogin.objects.exists()


def test_a_scheduled_run_keeps_its_code(api):
    submit(api, with_files(upload(api, FILES).json["id"], task(schedule={"cron": "0 0 1 1 *"})))
    prune_uploads(now=timezone.now() + 100 * KEPT_FOR)
    assert Blob.objects.exists()


def test_a_job_whose_credentials_were_removed_says_so(api, estate):
    estate.add_host()
    init(api)
    run = submit(api, with_repo())
    api.post("repos/init", {"repo_id": "model", "repo_info": REMOTE})
    estate.settle()
    assert "Run `dstack init`" in latest(api.get(run))["termination_reason_message"]


def test_a_deleted_users_credentials_are_pruned(api, api_as):
    init(api)
    init(api_as("ann", "user"))
    api.post("/api/users/delete", {"users": ["ann"]})
    prune_logins()
    assert [login.user.name for login in RepoLogin.objects.all()] == ["admin"]


@pytest.mark.django_db(transaction=True)
def test_a_sweep_amid_a_submit_leaves_its_code(api):
    spec = with_files(upload(api, FILES).json["id"])
    Upload.objects.update(used_at=timezone.now() - LONG_AFTER)
    Blob.objects.update(stored_at=timezone.now() - LONG_AFTER)

    def sweep():
        try:
            prune_uploads(now=timezone.now())
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as pool, transaction.atomic():
        submit(api, spec)
        pool.submit(sweep).result(timeout=30)

    assert Upload.objects.get().runs.exists()
    assert BlobPiece.objects.count() == 4
