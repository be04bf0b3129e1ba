from functools import partial

import pytest

from dstackd.core.actions.projects import MAX_PROJECTS_PER_USER
from dstackd.core.models import Member, Secret, User
from tests.core.racing import at_once

MAIN = "/api/projects/main"


def members(**roles):
    return {"members": [{"username": name, "project_role": role} for name, role in roles.items()]}


def roles():
    return sorted(Member.objects.filter(project__name="main").values_list("user__name", "role"))


def listed(api, **body):
    return sorted(project["project_name"] for project in api.post("/api/projects/list", body))


def test_the_creator_of_a_project_is_its_admin(api_as):
    project = api_as("ann").post("/api/projects/create", {"project_name": "lab"})
    assert project["owner"]["username"] == "ann"
    assert [(m["user"]["username"], m["project_role"]) for m in project["members"]] == [("ann", "admin")]


@pytest.mark.parametrize(("name", "code"), [("main", "resource_exists"), ("a/b", "error"), ("", "error")])
def test_a_project_needs_a_free_name_that_fits_in_a_path(api, name, code):
    assert api.refused("/api/projects/create", {"project_name": name}).code == code


@pytest.mark.django_db(transaction=True)
def test_requests_at_once_cannot_pass_the_limit_of_projects(api_as):
    create = partial(api_as("ann").request, "/api/projects/create")
    for number in range(MAX_PROJECTS_PER_USER - 1):
        create({"project_name": f"old-{number}"})
    replies = at_once([partial(create, {"project_name": f"new-{number}"}) for number in range(8)])
    assert sorted(reply.status for reply in replies) == [200] + [400] * 7


def test_the_list_holds_ones_own_projects_and_public_ones(api, api_as):
    ann = api_as("ann", "user")
    api.post("/api/projects/create", {"project_name": "open", "is_public": True})
    api.post("/api/projects/create", {"project_name": "closed"})
    assert listed(api) == ["closed", "main", "open"]
    assert listed(ann) == listed(api, username="ann") == ["main", "open"]
    assert listed(ann, include_not_joined=False) == ["main"]


def test_projects_are_deleted_all_or_none(api_as):
    ann = api_as("ann", "manager")
    ann.post("/api/projects/create", {"project_name": "lab"})
    ann.refused("/api/projects/delete", {"projects_names": ["lab", "main"]}, status=403)
    ann.refused("/api/projects/delete", {"projects_names": ["lab", "nowhere"]})
    assert listed(ann) == ["lab", "main"]


def test_a_project_with_an_active_run_stays(api):
    api.submit()
    api.refused("/api/projects/delete", {"projects_names": ["main"]})
    assert listed(api) == ["main"]


def test_a_deleted_project_leaves_nothing_to_the_next_of_that_name(api, api_as):
    ann = api_as("ann", "user")
    api.post("secrets/create_or_update", {"name": "key", "value": "old"})
    api.post("/api/projects/delete", {"projects_names": ["main"]})
    api.refused(f"{MAIN}/get", status=404)
    assert not Secret.objects.exists()
    api.post("/api/projects/create", {"project_name": "main"})
    ann.refused(f"{MAIN}/get", status=403)


def test_anyone_may_join_a_public_project_as_a_user_and_leave(api, api_as):
    ann = api_as("ann")
    ann.refused(f"{MAIN}/add_members", members(ann="user"), status=403)
    api.post(f"{MAIN}/update", {"is_public": True})
    ann.refused(f"{MAIN}/add_members", members(ann="manager"), status=403)
    ann.post(f"{MAIN}/add_members", members(ann="user"))
    assert ("ann", "user") in roles()
    ann.post(f"{MAIN}/remove_members", {"usernames": ["ann"]})
    assert roles() == [("admin", "admin")]


def test_a_user_added_twice_has_one_membership_with_the_later_role(api, api_as):
    api_as("ann")
    api.post(f"{MAIN}/add_members", {"members": members(ann="user")["members"] * 2})
    api.post(f"{MAIN}/add_members", members(ann="manager"))
    assert roles() == [("admin", "admin"), ("ann", "manager")]


@pytest.mark.django_db(transaction=True)
def test_admins_who_add_members_at_once_lose_and_double_none(api_as):
    admins = {name: api_as(f"admin-{name}", "admin") for name in "abcdef"}
    for name in [*admins, "everyones"]:
        api_as(name)
    at_once(
        [
            partial(admin.post, f"{MAIN}/add_members", members(**{name: "user"}, everyones="user"))
            for name, admin in admins.items()
        ]
    )
    assert [name for name, role in roles() if role == "user"] == sorted([*admins, "everyones"])


@pytest.mark.django_db(transaction=True)
def test_admins_who_leave_at_once_leave_one(api, api_as):
    admins = {"admin": api} | {name: api_as(name, "admin") for name in "abcde"}
    leave = f"{MAIN}/remove_members"
    at_once([partial(admin.request, leave, {"usernames": [name]}) for name, admin in admins.items()])
    assert len(roles()) == 1


def test_setting_members_replaces_them_but_keeps_an_admin(api, api_as):
    api_as("ann", "user")
    api_as("bob")
    assert "without an admin" in api.refused(f"{MAIN}/set_members", members(bob="user")).message
    assert roles() == [("admin", "admin"), ("ann", "user")]
    api.post(f"{MAIN}/set_members", members(bob="admin"))
    assert roles() == [("bob", "admin")]


def test_a_member_is_found_by_name_first_and_then_by_an_address_of_their_own(api, api_as):
    emails = {"ann": "", "bob": "ann", "cy": "cy@example.com", "di": "us@example.com", "ed": "us@example.com"}
    for name, email in emails.items():
        api_as(name)
        User.objects.filter(name=name).update(email=email)
    api.post(f"{MAIN}/add_members", members(**{"ann": "user", "CY@example.com": "user"}))
    assert "Several" in api.refused(f"{MAIN}/add_members", members(**{"us@example.com": "user"})).message
    assert api.refused(f"{MAIN}/add_members", members(**{"": "user"})).code == "resource_not_exists"
    assert [name for name, _ in roles()] == ["admin", "ann", "cy"]
