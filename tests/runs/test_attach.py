"""Who may attach, and what the client is told."""

from uuid import UUID

import pytest

from dstackd.core.models import Member, User
from dstackd.core.ssh_keys import generate_key_pair
from runs.attach.presence import note_attached
from runs.attach.rights import bare_key, load_guest_lists
from tests.support.api import latest, task

OLD_CLIENT = {"X-API-VERSION": "0.20.7"}


def guests(api, run):
    job_id = UUID(latest(api.get(run))["id"])
    found = load_guest_lists([job_id])
    return found[job_id].users_by_key if found else {}


def names(api, run):
    return set(guests(api, run).values())


def test_the_owner_and_the_admins_may_attach(api, api_as, estate):
    estate.add_host()
    run = api_as("owner", "user").submit()
    for name, role in {"peer": "user", "lead": "manager", "boss": "admin", "stranger": None}.items():
        api_as(name, role)
    assert names(api, run) == set()

    estate.start(run)
    assert names(api, run) == {"owner", "boss", "admin"}

    Member.objects.filter(user__name="owner").delete()
    User.objects.filter(name="boss").update(is_active=False)
    assert names(api, run) == {"admin"}

    estate.end(run)
    api.post("runs/delete", {"runs_names": [run["run_spec"]["run_name"]]})
    assert names(api, run) == set()


def test_only_global_admins_may_attach_on_the_local_fleet(api, api_as, estate):
    instance = estate.add_host("local")
    type(instance).objects.update(local_machine_id=instance.id)
    api_as("boss", "admin")
    estate.start(run := api.submit())

    assert names(api, run) == {"admin"}


def test_a_key_counts_until_it_is_deleted_or_replaced(api, estate):
    estate.add_host(blocks=2)
    given, added = (generate_key_pair("me@laptop").public for _ in range(2))
    row = api.post("/api/users/public_keys/add", {"key": added})
    usual = api.submit()
    spec = task() | {"ssh_key_pub": f"\ufeff{given}\r\n"}
    special = api.post("runs/apply", {"plan": {"run_spec": spec}})
    estate.settle()
    made = usual["run_spec"]["ssh_key_pub"]
    assert set(guests(api, usual)) == set(map(bare_key, [made, added]))
    assert set(guests(api, special)) == set(map(bare_key, [made, added, given]))

    api.post("/api/users/public_keys/delete", {"ids": [row["id"]]})
    fresh = api.post("/api/users/refresh_ssh_key", {"username": "admin"})["ssh_public_key"]

    assert set(guests(api, usual)) == {bare_key(fresh)}


def test_many_guest_lists_take_as_few_queries_as_one(api_as, estate, django_assert_num_queries):
    estate.add_host(blocks=4)
    runs = [api_as(f"user-{number}", "user").submit() for number in range(4)]
    estate.settle()

    with django_assert_num_queries(4):
        assert len(load_guest_lists([latest(run)["id"] for run in runs])) == 4


ADDRESSES = {
    "the name that was called": ("gpu-box.lab:8000", None, ("gpu-box.lab", 102)),
    "an IPv6 address": ("[::1]:8000", None, ("::1", 102)),
    "a name that is set": ("a.test", ("ssh.test", None), ("ssh.test", 102)),
    "a name and a port that are set": ("a.test", ("ssh.test", 22), ("ssh.test", 22)),
}


@pytest.mark.parametrize(("called", "configured", "expected"), ADDRESSES.values(), ids=ADDRESSES.keys())
def test_the_client_is_sent_to_the_endpoint(api, estate, settings, called, configured, expected):
    settings.SSH_ADDRESS = configured
    estate.add_host()
    estate.start(run := api.submit())

    job = latest(api.post("runs/get", {"id": run["id"]}, headers={"Host": called}))

    proxy = job["job_provisioning_data"]["ssh_proxy"]
    assert (proxy["hostname"], proxy["port"], proxy["username"]) == (*expected, job["id"])


@pytest.mark.parametrize("was_attached", [False, True])
def test_a_quick_failure_that_nobody_saw_comes_with_its_last_lines(api, estate, was_attached):
    estate.add_host()
    estate.start(run := api.submit())
    estate.print(run, b"".join(b"[%d]\n" % number for number in range(30)))
    if was_attached:
        note_attached([latest(run)["id"]], now=estate.now)
    estate.end(run, exit_status=1)

    replies = [api.post("runs/get", {"id": run["id"]}, headers=headers) for headers in ({}, OLD_CLIENT)]

    messages = [reply["latest_job_submission"]["termination_reason_message"] for reply in replies]
    expected = ["\n".join(form % number for number in range(10, 30)) for form in ("[%d]", "(%d)")]
    assert messages == ([None, None] if was_attached else expected)


@pytest.mark.parametrize(("seconds_ago", "shown"), [(0, "running"), (60, "done")])
def test_an_old_client_can_attach_to_a_job_that_has_just_ended(api, estate, seconds_ago, shown):
    estate.add_host()
    run = api.submit()
    estate.skip(seconds=-seconds_ago)
    estate.end(run)

    old = api.post("runs/get", {"id": run["id"]}, headers=OLD_CLIENT)

    assert (old["status"], old["latest_job_submission"]["status"]) == ("done", "done")
    assert (latest(old)["status"], latest(api.get(run))["status"]) == (shown, "done")
