"""`/openapi.json` is whole, and says of requests what the server does."""

import contextlib
import re
import subprocess
import sys
from collections import Counter
from functools import cache

import pytest
import schemathesis
from jsonschema import Draft202012Validator
from pydantic import ValidationError

from dstackd.core.api.routes import Callers
from dstackd.urls import ROUTES, urlpatterns
from tests.api.record import served_description
from tests.runs.specs.samples import SAMPLES, model_for, normalise
from tests.support.clients import CLIENT_VERSIONS, REPOSITORY
from tests.support.spec_cases import cases

document = cache(served_description)


def operations():
    for path, item in document()["paths"].items():
        yield from ((path, operation) for method, operation in item.items() if method != "description")


def validator(name):
    reference = {"$ref": f"#/components/schemas/{name}", "components": document()["components"]}
    return Draft202012Validator(reference)


def test_it_is_openapi_3_1_with_distinct_ids_and_described_tags():
    schemathesis.openapi.from_dict(document()).validate()
    assert max(Counter(operation["operationId"] for _, operation in operations()).values()) == 1
    used = {tag for _, operation in operations() for tag in operation["tags"]}
    assert used == {tag["name"] for tag in document()["tags"]}


def test_every_url_but_the_pages_is_in_it():
    served = {"/" + re.sub(r"<\w+:(\w+)>", r"{\1}", str(url.pattern)) for url in urlpatterns}
    assert served - document()["paths"].keys() == {"/", "/admin/", "/^api/", "/api/docs", "/openapi.json"}
    assert len({route.path for route in ROUTES}) == len(ROUTES)


def test_every_route_says_what_it_does_and_who_may_call_it():
    for path, operation in operations():
        what, _, who = operation["description"].partition("**For:**")
        assert (path, bool(what.strip()), bool(who.strip())) == (path, True, True)
    public = {route.path for route in ROUTES if route.callers is Callers.ANYONE}
    unguarded = {path for path, operation in operations() if operation.get("security") == []}
    assert unguarded == public | {"/healthcheck", "/readiness", "/api/server/get_info"}


def is_typed(schema):
    if "anyOf" in schema:
        return all(map(is_typed, schema["anyOf"]))
    if schema.get("type") == "array":
        return schema.get("maxItems") == 0 or is_typed(schema["items"])
    return "$ref" in schema or schema.get("type", "object") != "object"


def test_every_reply_has_a_type():
    for route in ROUTES:
        success = document()["paths"][route.path][route.method]["responses"].get("200")
        if route.reply is not None and success:
            assert is_typed(success["content"]["application/json"]["schema"]), route.path


def test_the_sample_files_fit_as_written_and_as_returned():
    for name, spec in SAMPLES.items():
        if spec["configuration"]["type"] == "volume":
            ask, answer = validator("CreateVolumeBody"), None
            spec = {"configuration": spec["configuration"]}
        else:
            model = model_for(spec).__name__
            ask, answer = validator(f"{model}-Input"), validator(f"{model}-Output")
        assert list(ask.iter_errors(spec)) == [], name
        if answer:
            assert [*ask.iter_errors(normalise(spec)), *answer.iter_errors(normalise(spec))] == [], name


TASK = {"type": "task", "commands": ["true"]}
SERVICE = {"type": "service", "port": 80}
FLEET = {"type": "fleet"}
FORMS = {
    "sizes": (TASK | {"resources": {"memory": {"min": "8GB"}, "shm_size": "1GB", "disk": 200}}, True),
    "an older client's CPUs": (TASK | {"resources": {"cpu": {"min": 2}}}, True),
    "a GPU": (
        TASK | {"resources": {"gpu": {"vendor": "AMD", "name": 4090, "compute_capability": 7.5}}},
        True,
    ),
    "numbers for text": (TASK | {"python": 3.11, "user": 0, "env": {"A": 1}, "tags": {"a": 1}}, True),
    "switches": (TASK | {"max_duration": False, "idle_duration": "off", "stop_duration": "5m"}, True),
    "selectors": (TASK | {"instances": ["a-0"], "fleets": ["a/b"], "schedule": {"cron": "0 0 * * *"}}, True),
    "groups": (
        SERVICE | {"groups": [{"name": None, "count": 1, "image": "a", "router": {"type": "smg"}}]},
        True,
    ),
    "open nodes": (FLEET | {"nodes": {"min": None, "max": 2}}, True),
    "no type": ({"commands": ["true"]}, False),
    "an unknown field": (TASK | {"colour": 1}, False),
    "a list for a range": (TASK | {"resources": {"memory": [1, 2]}}, False),
    "too short a window": (
        TASK | {"utilization_policy": {"min_gpu_utilization": 1, "time_window": 9}},
        False,
    ),
}


@cases(("configuration", "is_valid"), FORMS)
def test_the_schema_and_the_server_agree_on_shorthand(configuration, is_valid):
    spec = {"configuration": configuration, "profile": {}}
    model = model_for({"configuration": {"type": "task"} | configuration})
    with contextlib.nullcontext() if is_valid else pytest.raises(ValidationError):
        model.model_validate(spec)
    assert validator(f"{model.__name__}-Input").is_valid(spec) == is_valid


@pytest.mark.parametrize("version", CLIENT_VERSIONS)
def test_every_route_that_the_client_calls_is_served_but_presets(version):
    (folder,) = (REPOSITORY / ".clients" / version).glob("lib/*/site-packages/dstack/api/server")
    source = "".join(file.read_text() for file in folder.glob("_*.py"))
    called = {re.sub(r"{[^}]*}", "{}", path) for path in re.findall(r'"(/api/[^"]*)"', source)}
    served = {re.sub(r"{[^}]*}|oidc", "{}", path) for path in document()["paths"]}

    assert len(called) > 50
    assert {path for path in called - served if "/presets/" not in path} == set()


def test_it_is_built_at_the_first_request_and_loads_no_cloud_sdk():
    script = """
import sys, django
django.setup()
from django.test import Client
assert Client().get("/api/docs").status_code == 200
assert "dstackd.core.api.openapi.document" not in sys.modules
assert Client().get("/openapi.json").status_code == 200
assert not {"boto3", "google.cloud"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, check=True, timeout=120)


def test_every_field_of_the_request_for_logs_but_the_name_is_explained():
    fields = document()["components"]["schemas"]["PollLogsBody"]["properties"]

    assert [name for name, schema in fields.items() if "description" not in schema] == ["run_name"]
