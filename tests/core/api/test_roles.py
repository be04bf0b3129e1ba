"""Every route of the core, with every role."""

import pytest
from django.db import transaction

from dstackd.core.api import events, projects, secrets, tokens, users
from dstackd.core.models import Project
from dstackd.core.ssh_keys import generate_key_pair
from tests.core.api.rows import everything_stored

RANKS = ("stranger", "viewer", "user", "manager", "admin", "global admin")


def member(name, role):
    return {"username": name, "project_role": role}


def members(*more):
    """The project's present members, and more."""
    present = [member("admin", "admin"), *(member(f"a-{role}", role) for role in RANKS[1:5])]
    return {"members": [*present, *more]}


NEW_KEY = {"key": generate_key_pair("laptop").public}
# The route, a body that works, and the lowest rank that may send it.
CALLS = [
    ("users/list", {}, "stranger"),
    ("users/get_my_user", {}, "stranger"),
    ("users/get_user", {"username": "other"}, "global admin"),
    ("users/create", {"username": "new", "global_role": "user"}, "global admin"),
    ("users/update", {"username": "a-admin", "global_role": "admin"}, "global admin"),
    ("users/delete", {"users": ["other"]}, "global admin"),
    ("users/refresh_token", {"username": "other"}, "global admin"),
    ("users/refresh_ssh_key", {"username": "other"}, "global admin"),
    ("users/public_keys/list", {}, "stranger"),
    ("users/public_keys/add", NEW_KEY, "stranger"),
    ("users/public_keys/delete", {"ids": []}, "stranger"),
    ("users/tokens/list", {}, "stranger"),
    ("users/tokens/list", {"username": "other"}, "global admin"),
    ("users/tokens/create", {"name": "ci"}, "stranger"),
    ("users/tokens/create", {"name": "ci", "username": "other"}, "global admin"),
    ("users/tokens/revoke", {"ids": []}, "stranger"),
    ("events/list", {}, "stranger"),
    ("projects/list", {}, "stranger"),
    ("projects/list", {"username": "other"}, "global admin"),
    ("projects/create", {"project_name": "new"}, "stranger"),
    ("projects/delete", {"projects_names": ["main"]}, "admin"),
    ("projects/main/get", {}, "viewer"),
    ("projects/main/update", {"is_public": True}, "admin"),
    ("projects/main/set_members", members(member("other", "manager")), "manager"),
    ("projects/main/set_members", members(member("other", "admin")), "admin"),
    ("projects/main/add_members", {"members": [member("other", "manager")]}, "manager"),
    ("projects/main/add_members", {"members": [member("a-manager", "admin")]}, "admin"),
    ("projects/main/add_members", {"members": [member("a-user", "manager")]}, "manager"),
    ("projects/main/add_members", {"members": [member("a-viewer", "user")]}, "manager"),
    ("projects/main/add_members", {"members": [member("other", "viewer")]}, "manager"),
    ("projects/main/add_members", {"members": [member("admin", "user")]}, "admin"),
    ("projects/main/remove_members", {"usernames": ["a-user"]}, "user"),
    ("projects/main/remove_members", {"usernames": ["a-manager"]}, "manager"),
    ("projects/main/remove_members", {"usernames": ["admin"]}, "admin"),
    ("project/main/secrets/list", {}, "admin"),
    ("project/main/secrets/get", {"name": "key"}, "admin"),
    ("project/main/secrets/create_or_update", {"name": "key", "value": "new"}, "admin"),
    ("project/main/secrets/delete", {"secrets_names": ["key"]}, "admin"),
]


@pytest.fixture
def callers(api, api_as):
    api.post("secrets/create_or_update", {"name": "key", "value": "old"})
    api_as("other")
    in_project = {role: api_as(f"a-{role}", role) for role in RANKS[1:5]}
    return {"stranger": api_as("a-stranger"), **in_project, "global admin": api}


def check_ranks(callers, route, body, lowest, ranks=RANKS):
    before = everything_stored()
    for rank in ranks:
        with transaction.atomic():
            reply = callers[rank].request(f"/api/{route}", body)
            allowed = RANKS.index(rank) >= RANKS.index(lowest)
            assert reply.status == (200 if allowed else 403), (route, body, rank, reply.content)
            assert allowed or everything_stored() == before, (route, body, rank)
            transaction.set_rollback(True)


def test_the_table_names_every_route():
    urls = [url for module in (events, projects, secrets, tokens, users) for url in module.routes.urls]
    routes = {str(url.pattern).replace("<slug:project_name>", "main") for url in urls}
    assert {f"api/{route}" for route, _, _ in CALLS} == routes


def test_each_route_takes_its_role_and_a_refusal_changes_nothing(callers):
    for call in CALLS:
        check_ranks(callers, *call)


def test_managers_keep_secrets_if_the_server_says_so(callers, settings):
    settings.MANAGERS_MANAGE_SECRETS = True
    for route, body, _ in CALLS:
        if "/secrets/" in route:
            check_ranks(callers, route, body, "manager")


@pytest.mark.parametrize("allowed", [False, True])
def test_the_client_is_told_who_may_manage_secrets(callers, settings, allowed):
    settings.MANAGERS_MANAGE_SECRETS = allowed
    listed = callers["user"].post("/api/projects/main/get")["members"]
    told = {each["project_role"]: each["permissions"]["can_manage_secrets"] for each in listed}
    assert told == {"admin": True, "manager": allowed, "user": False, "viewer": False}


def test_a_public_project_lets_strangers_look_and_nothing_more(callers):
    Project.objects.update(is_public=True)
    for route, body, lowest in CALLS:
        check_ranks(callers, route, body, "stranger" if route.endswith("main/get") else lowest, ["stranger"])
