"""Every route of the API, as the URLconf lists them, answers bad input in dstack's shapes."""

import json
from datetime import datetime
from typing import get_args
from uuid import uuid4

import pytest
from django.db import transaction
from django.test import Client
from hypothesis import HealthCheck, given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

from dstackd.core.api.routes import Callers
from dstackd.core.api.wire import Body
from dstackd.core.ssh_keys import generate_key_pair
from dstackd.urls import ROUTES
from tests.core.api.rows import everything_stored
from tests.support.api import task

# Each path, and the model of its body.
BODIES = {
    route.path.replace("{project_name}", "main").replace("{backend_name}", "aws"): route.body or Body
    for route in ROUTES
    if route.method == "post" and route.callers is not Callers.ANYONE
}
FIELDS = [(path, name) for path, model in BODIES.items() for name in model.model_fields]
YAML = {"Content-Type": "application/yaml"}
BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))

# Good values for the required fields, so that a bad one beside them gets as far as it can.
GOOD = {
    **dict.fromkeys(["name", "run_name", "project_name", "repo_id", "value", "fleet_name"], "thing"),
    **{name: ["thing"] for name in ["users", "names", "runs_names", "secrets_names", "repos_ids"]},
    **dict.fromkeys(["id", "job_submission_id"], str(uuid4())),
    "hash": "0" * 64,
    "username": "ann",
    "usernames": ["ann"],
    "members": [{"username": "ann", "project_role": "user"}],
    "global_role": "user",
    "key": generate_key_pair("key").public,
    "ids": [],
    "projects_names": [],
    "instance_nums": [0],
    "instance_num": 0,
    "repo_info": {"repo_type": "virtual"},
    "run_spec": task(),
    "plan": {"run_spec": task()},
    "spec": {"configuration": {"type": "fleet", "nodes": 1}, "profile": {"name": "default"}},
}


def body_for(path, **fields):
    required = [name for name, field in BODIES[path].model_fields.items() if field.is_required()]
    good = GOOD | {"plan": {"spec": GOOD["spec"]}} if "/fleets/" in path else GOOD
    return {name: good[name] for name in required if name in good} | fields


def check_shape(reply, path):
    assert 400 <= reply.status < 500, (path, reply)
    assert list(reply.json) == ["detail"], (path, reply)
    keys = [set(entry) for entry in reply.json["detail"]]
    expected = [{"loc", "msg", "type"}] * max(len(keys), 1) if reply.status == 422 else [{"msg", "code"}]
    assert keys == expected, (path, reply)


def check_refused(api, requests, status, cause="", **options):
    before = everything_stored()
    assert requests
    for path, body in requests:
        reply = api.refused(path, body, status=status, **options)
        check_shape(reply, path)
        assert cause in reply.content.decode(), (path, reply)
    assert everything_stored() == before


UNREADABLE = {
    "malformed JSON": (b'{"name": ', None, "Invalid JSON"),
    "not UTF-8": (b'{"name": "\xff"}', None, "UTF-8"),
    "deep JSON": (b"[" * 5000, None, "nested"),
    "a huge number": (b'{"limit": 1' + b"0" * 30 + b"}", None, "64 bits"),
    "an endless number": (b'{"limit": 1e999}', None, "finite"),
    "a lone surrogate": (b'{"name": "\\ud800"}', None, "surrogate"),
    "a list": (b"[]", None, "mapping"),
    "null": (b"null", None, "mapping"),
    "an unknown field": (b'{"colour": 1}', None, "colour"),
    "malformed YAML": (b"name: [", YAML, "Invalid YAML"),
    "an alias bomb": (BOMB.encode(), YAML, "aliases"),
    "YAML text": (b"hello", YAML, "mapping"),
    "YAML keys that are not text": (b"1: a\n2030-01-01: b\nnull: c", YAML, "strings"),
    "a YAML date that never was": (b"name: 2030-13-45", YAML, "timestamp"),
}


@pytest.mark.parametrize(("body", "headers", "cause"), UNREADABLE.values(), ids=UNREADABLE.keys())
def test_a_body_that_cannot_be_read_is_422_with_its_cause(api, body, headers, cause):
    check_refused(api, [(path, body) for path in BODIES], 422, cause, headers=headers)


@pytest.mark.parametrize("value", [[[{}]], "a\0b"], ids=["a wrong type", "NUL"])
def test_a_bad_value_in_any_field_is_422_with_the_fields_name(api, value):
    before = everything_stored()
    for path, name in FIELDS:
        reply = api.refused(path, body_for(path, **{name: value}), status=422)
        check_shape(reply, path)
        assert name in reply.content.decode(), (path, reply)
    assert everything_stored() == before


@pytest.mark.parametrize(
    "time", ["9999-12-31T23:59:59-23:59", "0001-01-01T00:00:00+23:59", "0000-01-01", 2**62, -1e300]
)
def test_a_time_beyond_the_calendar_is_422(api, time):
    def is_time(path, name):
        options = get_args(BODIES[path].model_fields[name].annotation)
        return any(datetime in get_args(option) for option in options)

    requests = [(path, body_for(path, **{name: time})) for path, name in FIELDS if is_time(path, name)]
    check_refused(api, requests, 422)


def test_an_oversized_body_is_413(api, settings):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 2**20
    body = json.dumps({"name": "x" * 2**20}).encode()
    check_refused(api, [(path, body) for path in BODIES], 413, "limit of 1 MiB")


PART = b'--x\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n1\r\n'
UPLOADS = {
    "JSON": (b"{}", "application/json", 415),
    "no boundary": (PART, "multipart/form-data", 400),
    "no parts": (b"junk", "multipart/form-data; boundary=x", 400),
    "too many files": (PART * 200 + b"--x--", "multipart/form-data; boundary=x", 400),
}


@pytest.mark.parametrize(("body", "kind", "status"), UPLOADS.values(), ids=UPLOADS.keys())
def test_a_broken_upload_is_refused(api, body, kind, status):
    requests = [(path, body) for path in BODIES if "upload" in path]
    check_refused(api, requests, status, headers={"Content-Type": kind})


TOKENS = {
    "none": ("", 401),
    "an empty one": ("Bearer ", 401),
    "another scheme": ("Basic YTpi", 401),
    "an unknown one": ("Bearer nonsense", 403),
    "odd bytes": ("Bearer \xff\0", 403),
}


@pytest.mark.parametrize(("header", "status"), TOKENS.values(), ids=TOKENS.keys())
def test_the_token_is_checked_before_the_body(api, header, status):
    check_refused(api, [(path, b"{") for path in BODIES], status, "token", headers={"Authorization": header})


def test_a_stranger_to_the_project_is_403(api_as):
    check_refused(api_as("ann"), [(path, b"{") for path in BODIES if "/main/" in path], 403, "'main'")


def test_an_unknown_project_or_route_is_404(api):
    paths = [path.replace("/main/", "/nowhere/") for path in BODIES if "/main/" in path]
    paths += ["/api/nowhere", "/api/users/list/nowhere", "/api/project/nowhere%00/runs/get"]
    check_refused(api, [(path, {}) for path in paths], 404, "nowhere")


def test_another_method_is_405(api):
    client = Client(enforce_csrf_checks=True, headers={"Authorization": f"Bearer {api.token}"})
    for method, path in [("POST", "/healthcheck"), *(("GET", path) for path in BODIES)]:
        response = client.generic(method, path)
        expected = {"detail": [{"msg": f'Method "{method}" not allowed.', "code": "error"}]}
        assert (response.status_code, response.json()) == (405, expected), path


def test_the_answer_is_json_whatever_is_asked_for(api):
    assert api.post("secrets/list?format=xml", headers={"Accept": "text/html"}) == []


def test_a_refusal_and_a_misfit_have_the_bodies_that_the_client_reads(api):
    message = "Secret 'key' does not exist in project 'main'."
    assert api.refused("secrets/get", {"name": "key"}).json == {
        "detail": [{"msg": message, "code": "resource_not_exists"}]
    }
    assert api.refused("secrets/get", {}, status=422).json == {
        "detail": [{"loc": ["body", "name"], "msg": "Field required", "type": "missing"}]
    }


EDGES = ["", " ", "%", "x" * 300, "é" * 9000, "9" * 18, "0001-01-01T00:00:00Z", "9999-12-31T23:59:59Z"]
SCALARS = st.one_of(
    st.sampled_from([*EDGES, None, True, -1, 0, 2**31, 2**63 - 1, 1e308, str(uuid4())]),
    st.text(max_size=8),
    st.floats(),
)
JUNK = SCALARS | st.lists(SCALARS, max_size=2) | st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)


@hypothesis_settings(max_examples=6, suppress_health_check=list(HealthCheck))
@given(values=st.lists(JUNK, min_size=len(FIELDS), max_size=len(FIELDS)))
def test_junk_in_a_known_field_is_never_a_500(api, values):
    with transaction.atomic():
        api.post("/api/users/create", {"username": "ann", "global_role": "user"})
        for (path, name), value in zip(FIELDS, values, strict=True):
            reply = api.request(path, body_for(path, **{name: value}))
            if reply.status != 200:
                check_shape(reply, path)
        transaction.set_rollback(True)
