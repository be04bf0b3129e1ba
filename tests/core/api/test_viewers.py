"""The read-only role. test_roles.py says which routes it may call."""

import json

import pytest

from dstackd.core.models import Member, Project, User
from runs.attach.rights import load_guest_lists
from runs.models import Run
from runs.specs.run import RunSpec
from tests.support.api import latest
from tests.support.browser import Console, row_url, text_of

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


def test_what_the_client_fills_from_env_is_hidden_and_probes_stay_distinct(api, viewer):
    probes = [
        {"headers": [{"name": "Key", "value": "hush"}]},
        {"headers": [{"name": "Key", "value": "hush too"}]},
        {"url": "/ready?key=hush", "method": "post", "body": "hush"},
    ]
    run = api.submit(
        type="service",
        port=80,
        image="x",
        registry_auth={"username": "hush", "password": "x"},
        probes=[{"type": "http", **probe} for probe in probes],
    )

    shown = viewer.get(run)
    assert "hush" not in json.dumps(shown)
    # The client refuses equal probes too, and would fail on any list with this run in it.
    assert RunSpec.model_validate(shown["run_spec"]).configuration.probes[2].url == "/ready?(hidden)"
    page = text_of(Console(User.objects.get(name="vic")).get(row_url(Run.objects.get())))
    assert ("/ready" in page, "hush" in page) == (True, False)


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
