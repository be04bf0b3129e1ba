import base64
import hashlib
from functools import partial

import pytest
from cryptography.hazmat.primitives.serialization import load_ssh_private_key

from dstackd.core.models import User
from dstackd.core.ssh_keys import generate_key_pair
from tests.core.api.rows import everything_stored
from tests.core.racing import at_once

ME = "/api/users/get_my_user"
KEYS = "/api/users/public_keys"
PAIR = generate_key_pair("me@laptop")
TYPE, ENCODED, _ = PAIR.public.split()


def create(api, name, role="user", **fields):
    created = api.post("/api/users/create", {"username": name, "global_role": role, **fields})
    return api.using(token=created["creds"]["token"])


def shown_to(api):
    calls = [("users/list", {}), ("users/get_user", {"username": "ann"}), ("events/list", {})]
    return b"".join(api.request(f"/api/{route}", body).content for route, body in calls).decode()


def test_a_token_is_stored_hashed_and_shown_only_when_made(api):
    ann = create(api, "ann")
    assert ann.post(ME)["creds"] == {"token": ann.token, "expires_at": None}
    assert hashlib.sha256(ann.token.encode()).hexdigest() in everything_stored()
    assert ann.token not in everything_stored() + shown_to(api) + shown_to(ann)


def test_a_refreshed_token_replaces_the_old_one(api_as):
    ann = api_as("ann")
    token = ann.post("/api/users/refresh_token", {"username": "ann"})["creds"]["token"]
    ann.refused(ME, status=403)
    assert ann.using(token=token).post(ME)["username"] == "ann"


def test_a_private_key_is_encrypted_at_rest_and_goes_to_its_owner_alone(api):
    ann = create(api, "ann")
    old = ann.post(ME)
    by_admin = api.post("/api/users/refresh_ssh_key", {"username": "ann"})
    assert (by_admin["ssh_private_key"], by_admin["creds"]) == (None, {"token": "", "expires_at": None})
    new = ann.post(ME)
    assert new["ssh_public_key"] != old["ssh_public_key"]
    public = load_ssh_private_key(new["ssh_private_key"].encode(), None).public_key().public_bytes_raw()
    assert base64.b64decode(new["ssh_public_key"].split()[1]).endswith(public)
    assert "PRIVATE KEY" not in everything_stored() + shown_to(api) + shown_to(ann)


def test_an_inactive_users_token_does_not_work(api):
    ann = create(api, "ann", active=False)
    ann.refused(ME, status=403)
    api.post("/api/users/update", {"username": "ann", "global_role": "user", "active": True})
    ann.post(ME)


def test_a_deleted_user_leaves_nothing_to_the_next_of_that_name(api, api_as):
    old = api_as("ann", "admin")
    api.post("/api/users/delete", {"users": ["ann"]})
    old.refused(ME, status=403)
    assert api.refused("/api/users/get_user", {"username": "ann"}).code == "resource_not_exists"
    assert len(api.post("/api/projects/main/get")["members"]) == 1
    create(api, "ann").refused("/api/projects/main/get", status=403)


REFUSALS = {
    "a name in use": ("create", {"username": "ann", "global_role": "user"}, "resource_exists"),
    "a name with a space": ("create", {"username": "a b", "global_role": "user"}, "error"),
    "a name with a line end": ("create", {"username": "bob\n", "global_role": "user"}, "error"),
    "one unknown among others": ("delete", {"users": ["ann", "nobody"]}, "resource_not_exists"),
    "deleting the last admin": ("delete", {"users": ["ann", "admin"]}, "error"),
    "demoting the last admin": ("update", {"username": "admin", "global_role": "user"}, "error"),
    "deactivating the last admin": (
        "update",
        {"username": "admin", "global_role": "admin", "active": False},
        "error",
    ),
}


@pytest.mark.parametrize(("route", "body", "code"), REFUSALS.values(), ids=REFUSALS.keys())
def test_a_refusal_has_its_code_and_changes_nothing(api, route, body, code):
    create(api, "ann")
    before = everything_stored()
    assert api.refused(f"/api/users/{route}", body).code == code
    assert everything_stored() == before


@pytest.mark.django_db(transaction=True)
def test_admins_who_step_down_at_once_leave_one(api):
    admins = {"admin": api} | {name: create(api, name, "admin") for name in "abcde"}
    at_once(
        [
            partial(each.request, "/api/users/update", {"username": name, "global_role": "user"})
            for name, each in admins.items()
        ]
    )
    assert User.objects.filter(global_role="admin").count() == 1


def test_only_global_admins_list_other_users(api, api_as):
    ann = api_as("ann", "admin")
    assert [user["username"] for user in ann.post("/api/users/list")] == ["ann"]
    page = api.post("/api/users/list", {"return_total_count": True, "limit": 1})
    assert (page["total_count"], [user["username"] for user in page["users"]]) == (2, ["ann"])


def test_a_name_pattern_is_plain_text_of_a_length_that_sqlite_can_search_for(api):
    create(api, "a_b")
    assert [user["username"] for user in api.post("/api/users/list", {"name_pattern": "A_"})] == ["a_b"]
    api.refused("/api/users/list", {"name_pattern": "x" * 60_000}, status=422)


def test_public_keys_belong_to_their_user(api, api_as):
    ann = api_as("ann")
    key = ann.post(f"{KEYS}/add", {"key": f"\ufeff{PAIR.public}\r\n"})
    assert (key["name"], key["type"]) == ("me@laptop", "ssh-ed25519")
    assert ann.refused(f"{KEYS}/add", {"key": f"{TYPE} {ENCODED}"}).code == "resource_exists"
    assert api.post(f"{KEYS}/list") == []
    api.post(f"{KEYS}/delete", {"ids": [key["id"]]})
    assert ann.post(f"{KEYS}/list") == [key]
    ann.post(f"{KEYS}/delete", {"ids": [key["id"]]})
    assert ann.post(f"{KEYS}/list") == []


NOT_KEYS = {
    "nothing": "",
    "a private key": PAIR.private,
    "two keys": f"{PAIR.public}\n{PAIR.public}",
    "cut short": f"{TYPE} {ENCODED[:-8]}",
    "the wrong type": f"ssh-rsa {ENCODED}",
    "an invisible character": f"{TYPE} {ENCODED}\u200b",
    "a stray quote": f'{TYPE} {ENCODED}"',
}


@pytest.mark.parametrize("text", NOT_KEYS.values(), ids=NOT_KEYS.keys())
def test_what_is_not_one_public_key_is_refused_without_being_quoted(api, text):
    message = api.refused(f"{KEYS}/add", {"key": text}).message
    assert message == "That is not an OpenSSH public key. Send the one line of a `.pub` file."


def test_a_projects_only_admins_are_not_deleted(api, api_as):
    ann, _ = api_as("ann"), api_as("bob")
    for name in ("shared", "gone"):
        ann.post("/api/projects/create", {"project_name": name})
    ann.post("/api/projects/delete", {"projects_names": ["gone"]})
    ann.post("/api/projects/shared/add_members", {"members": [{"username": "bob", "project_role": "admin"}]})

    refusal = api.refused("/api/users/delete", {"users": ["ann", "bob"]})
    assert "project 'shared' without an admin" in refusal.message
    api.post("/api/users/delete", {"users": ["ann"]})
    api.refused("/api/users/delete", {"users": ["bob"]})
