import pytest

from dstackd.core.errors import Refused
from dstackd.core.models import User
from runs.models import Run, Upload
from runs.priorities import change_priority
from runs.reruns import run_again
from tests.runs.test_code import DIFF, FILES, init, submit, with_files, with_repo
from tests.support.api import task
from tests.support.code import TOKEN, digest, upload

OWN_KEY = "ssh-ed25519 AAAA laptop"


@pytest.fixture
def finish(api, estate):
    """Submits a spec as the admin, and lets the run end."""
    estate.add_host(docker=True)

    def finish(spec):
        run = submit(api, spec)
        estate.end(run)
        return Run.objects.get(id=run["id"])

    return finish


@pytest.fixture
def ann(api_as):
    return api_as("ann", "user"), User.objects.get(name="ann")


def test_the_old_run_stays_and_each_new_one_gets_a_name_of_its_own(project, admin, estate, finish):
    long = "n" * 41
    for name in ("llama-3", long):
        finish(task("python train.py", name=name) | {"ssh_key_pub": OWN_KEY})
    again = run_again(project, name="llama-3", actor=admin)
    estate.end({"id": again.id})

    later = [run_again(project, name=name, actor=admin).name for name in (again.name, "llama-3", long)]

    assert later == ["llama-3-again-2", "llama-3-again-3", "n" * 35 + "-again"]
    assert Run.objects.existing().count() == 6
    assert (again.run_spec.configuration.commands, again.run_spec.ssh_key_pub) == (
        ["python train.py"],
        OWN_KEY,
    )


def test_an_active_run_is_not_repeated_nor_another_replaced(project, admin, api, finish):
    finish(task(name="old"))
    api.submit(name="active")

    with pytest.raises(Refused, match="still active"):
        run_again(project, name="active", actor=admin)
    with pytest.raises(Refused, match="'old' exists already"):
        run_again(project, name="old", new_name="old", actor=admin)


def test_another_member_gets_the_code_but_neither_the_owners_login_nor_key(project, api, estate, finish, ann):
    (as_ann, user), _ = ann, init(api)
    upload(api, DIFF, repo="model")
    spec = with_files(upload(api, FILES).json["id"], with_repo(diff=DIFF, repo_config_email="admin@lab.test"))
    old = finish(spec | {"ssh_key_pub": OWN_KEY})

    with pytest.raises(Refused, match="no address or credentials"):
        run_again(project, run_id=old.id, actor=user)
    assert not Upload.objects.filter(user=user).exists()
    init(as_ann, oauth_token="anns-token")
    new = run_again(project, run_id=old.id, actor=user)
    estate.settle()

    code = estate.workload({"id": new.id})["code"]
    assert (new.user, new.run_spec.ssh_key_pub) == (user, user.ssh_public_key)
    assert (code["repo"]["clone"]["token"], code["repo"]["clone"]["user_email"]) == ("anns-token", None)
    assert (code["repo"]["upload"]["hash"], code["archives"][0]["upload"]["hash"]) == (
        digest(DIFF),
        digest(FILES),
    )
    assert TOKEN not in str(code)


def test_a_run_whose_code_was_pruned_is_refused(project, admin, api, finish):
    old = finish(with_files(upload(api, FILES).json["id"]))
    Upload.objects.all().delete()

    with pytest.raises(Refused, match="no longer kept"):
        run_again(project, run_id=old.id, actor=admin)


def test_a_raised_priority_goes_first_and_is_in_the_spec(project, admin, api, estate):
    estate.add_host()
    holder = api.submit()
    estate.start(holder)
    first, second = (api.submit(name=name, retry=True) for name in ("first", "second"))

    change_priority(project, 7, name="second", actor=admin)
    estate.end(holder)

    assert [api.get(run)["status"] for run in (first, second)] == ["submitted", "provisioning"]
    assert (api.get(second)["run_spec"]["configuration"]["priority"], api.get(second)["deployment_num"]) == (
        7,
        0,
    )
    assert "Run priority changed: 0 -> 7" in api.events()


@pytest.mark.parametrize(
    ("priority", "refusal"), [(101, "from 0 to 100"), (-1, "from 0 to 100"), (5, "has finished")]
)
def test_a_priority_is_refused(project, admin, finish, priority, refusal):
    with pytest.raises(Refused, match=refusal):
        change_priority(project, priority, run_id=finish(task()).id, actor=admin)
