"""The read-only role. test_roles.py says which routes it may call."""

import json

import pytest

from dstackd.core.models import Member, Project
from runs.attach.rights import load_guest_lists
from tests.support.api import latest

PROJECT = "/api/projects/main"
AS_CLIENT = {"X-API-VERSION": "0.22.5"}


@pytest.fixture
def viewer(api_as):
    return api_as("vic", "viewer")


def role_of(name):
    return Member.objects.get(user__name=name).role


def test_a_viewer_reads_runs_and_fleets_without_their_secrets(api, api_as, viewer, estate):
    estate.add_host()
    fleet = api.post("fleets/list")[0]
    spec = {"configuration": {"type": "fleet", "name": "cloud", "nodes": "0..1", "env": {"KEY": "hush"}}}
    api.post("fleets/apply", {"plan": {"spec": spec | {"profile": {}}}, "force": False})
    run = api.submit(env={"KEY": "hush"}, image="x", registry_auth={"username": "me", "password": "hush"})
    calls = {
        "runs/get": {"id": run["id"]},
        "/api/runs/list": {},
        "fleets/get": {"name": "cloud"},
        "fleets/list": {},
        "/api/fleets/list": {},
    }
    user = api_as("ann", "user")

    for route, body in calls.items():
        shown, whole = (json.dumps(caller.post(route, body)) for caller in (viewer, user))
        assert ("KEY" in shown, "hush" in shown, "hush" in whole) == (True, False, True), route
    assert viewer.post("fleets/get", {"name": fleet["name"]})["id"] == fleet["id"]
    assert viewer.events(target_runs=[run["id"]]) == api.events(target_runs=[run["id"]]) != []


def test_an_owner_who_became_a_viewer_cannot_attach(api_as, estate):
    estate.add_host()
    estate.start(run := (owner := api_as("ann", "user")).submit())

    def guests():
        [guest_list] = load_guest_lists([latest(owner.get(run))["id"]]).values()
        return set(guest_list.users_by_key.values())

    assert guests() == {"admin", "ann"}
    Member.objects.filter(user__name="ann").update(role="viewer")
    assert guests() == {"admin"}


def test_the_client_sees_a_user_and_cannot_promote_them_by_sending_the_list_back(api, viewer):
    def listed(**options):
        members = api.post(f"{PROJECT}/get", **options)["members"]
        assert [it["read_only"] for it in members] == [False, True]
        return [{"username": it["user"]["username"], "project_role": it["project_role"]} for it in members]

    shown = listed(headers=AS_CLIENT)
    assert [members[1]["project_role"] for members in (shown, listed())] == ["user", "viewer"]

    api.post(f"{PROJECT}/set_members", {"members": shown}, headers=AS_CLIENT)
    assert role_of("vic") == "viewer"
    for route, headers in ("set_members", None), ("add_members", AS_CLIENT):
        Member.objects.filter(user__name="vic").update(role="viewer")
        api.post(f"{PROJECT}/{route}", {"members": shown}, headers=headers)
        assert role_of("vic") == "user"


def test_a_viewer_may_leave_and_anyone_may_join_a_public_project_as_one(viewer):
    joining = {"members": [{"username": "vic", "project_role": "viewer"}]}
    viewer.post(f"{PROJECT}/remove_members", {"usernames": ["vic"]})
    viewer.refused(f"{PROJECT}/add_members", joining, status=403)

    Project.objects.update(is_public=True)
    viewer.post(f"{PROJECT}/add_members", joining)
    assert role_of("vic") == "viewer"
