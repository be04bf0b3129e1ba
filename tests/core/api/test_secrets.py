from functools import partial

import pytest
from cryptography.fernet import InvalidToken

from dstackd.core.actions.secrets import MAX_SECRET_BYTES, set_secret
from dstackd.core.errors import NotFound
from dstackd.core.models import Project, Secret
from tests.core.api.rows import everything_stored
from tests.core.racing import at_once

SET = "secrets/create_or_update"
VALUE = "hunter2 'é'\n${x}"


def value_of(api, name="key"):
    return api.post("secrets/get", {"name": name})["value"]


def test_a_value_is_encrypted_at_rest_and_comes_back_through_get_alone(api):
    first = api.post(SET, {"name": "key", "value": "hunter2"})
    second = api.post(SET, {"name": "key", "value": VALUE})
    assert [first] == [second] == api.post("secrets/list")
    assert value_of(api) == VALUE
    assert api.events(target_secrets=[first["id"]]) == ["Secret created", "Secret updated"]
    assert "hunter2" not in f"{first} {api.post('/api/events/list')} {everything_stored()}"


BAD = {
    "a bad name": {"name": "a b", "value": VALUE},
    "no name": {"value": VALUE},
    "a list": {"name": "key", "value": [VALUE]},
    "a misspelt field": {"name": "key", "valeu": VALUE},
    "NUL": {"name": "key", "value": VALUE + "\0"},
    "too many bytes": {"name": "key", "value": VALUE + "é" * (MAX_SECRET_BYTES // 2)},
    "cut short": b'{"name": "key", "value": "hunter2',
}


@pytest.mark.parametrize("body", BAD.values(), ids=BAD.keys())
def test_a_refusal_never_echoes_the_value(api, body, caplog):
    reply = api.request(SET, body)
    assert reply.status in (400, 422)
    assert "hunter2" not in reply.content.decode() + caplog.text


def test_secrets_are_deleted_all_or_none(api):
    api.post(SET, {"name": "key", "value": VALUE})
    assert api.refused("secrets/delete", {"secrets_names": ["key", "other"]}).code == "resource_not_exists"
    api.post("secrets/delete", {"secrets_names": ["key", "key"]})
    assert api.refused("secrets/get", {"name": "key"}).code == "resource_not_exists"


def test_another_project_has_its_own_secrets(api):
    api.post(SET, {"name": "key", "value": VALUE})
    api.post("/api/projects/create", {"project_name": "lab"})
    lab = api.using(project="lab")
    assert lab.post("secrets/list") == []
    lab.refused("secrets/get", {"name": "key"})
    lab.post(SET, {"name": "key", "value": "theirs"})
    assert value_of(api) == VALUE


def test_a_secret_that_arrives_as_its_project_is_deleted_is_not_kept(api, admin):
    seen = Project.objects.get(name="main")
    api.post("/api/projects/delete", {"projects_names": ["main"]})
    with pytest.raises(NotFound):
        set_secret(seen, "key", VALUE, actor=admin)
    assert not Secret.objects.exists()


def test_a_plain_member_may_use_a_secret_in_a_run_without_seeing_it(api_as):
    api_as("boss", "admin").post(SET, {"name": "key", "value": VALUE})
    ann, env = api_as("ann", "user"), {"KEY": "${{ secrets.key }}"}
    assert "hunter2" not in f"{ann.plan(env=env)} {ann.submit(env=env)} {everything_stored()}"


@pytest.mark.django_db(transaction=True)
def test_writers_of_one_new_secret_all_succeed(api):
    at_once([partial(api.post, SET, {"name": "key", "value": value}) for value in "abcdef"])
    assert Secret.objects.get().value in "abcdef"


def test_after_a_rotation_the_first_key_encrypts_and_the_second_still_decrypts(api, settings):
    api.post(SET, {"name": "key", "value": VALUE})
    new_key = "the key that takes over from the old one"
    settings.SECRET_KEYS = (new_key, *settings.SECRET_KEYS)
    assert value_of(api) == VALUE
    assert "PRIVATE KEY" in api.post("/api/users/get_my_user")["ssh_private_key"]
    api.post(SET, {"name": "later", "value": "new"})
    settings.SECRET_KEYS = (new_key,)
    assert value_of(api, "later") == "new"
    with pytest.raises(InvalidToken):
        _ = Secret.objects.get(name="key").value
