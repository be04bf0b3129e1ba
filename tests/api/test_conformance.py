"""schemathesis against the server's own description, in a project that has something of every kind.

No loop runs, and each call is rolled back. `DSTACKD_TEST_FUZZ=100` makes 100 unseeded calls of each route.
"""

import socket
from contextlib import contextmanager
from io import BytesIO
from typing import NoReturn
from urllib.parse import urlsplit

import pytest
import schemathesis
from django.core import signals
from django.core.wsgi import get_wsgi_application
from django.db import close_old_connections, transaction
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from backends.registry import backend_types
from dstackd.core.api.openapi.texts import EXAMPLES
from dstackd.urls import ROUTES
from tests.api.tour import ARCHIVE, WEBHOOK_URL, furnish
from tests.support.code import digest
from tests.support.fuzzing import DEPTH

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
PLACES = {"project_name": "main", "run_name": "fit", "backend_name": "aws"}
# The proxy is not Django's, and readiness looks from other threads, which would not see the test's rows.
ELSEWHERE = ("/proxy/", "/readiness")
NEVER_SUCCEED = {
    *(route.path for route in ROUTES if route.reply is NoReturn),
    *(f"/api/auth/oidc/{step}" for step in ("authorize", "callback")),  # There is no provider here.
}


@contextmanager
def rolled_back():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


class Tour:
    def __init__(self, token, bodies):
        self.headers, self._bodies = {"Authorization": f"Bearer {token}"}, bodies
        schema = schemathesis.openapi.from_wsgi("/openapi.json", get_wsgi_application())
        every = (result.ok() for result in schema.get_all_operations())
        self.operations = [operation for operation in every if not operation.path.startswith(ELSEWHERE)]

    def good_case(self, operation):
        places = {name: value for name, value in PLACES.items() if f"{{{name}}}" in operation.path}
        if "/backends/create" in operation.path:
            places["project_name"] = "empty"
        if "/upload_" in operation.path:
            return operation.Case(path_parameters=places, media_type="multipart/form-data")
        bodies = (body for end, body in self._bodies.items() if operation.path.endswith(f"/{end}"))
        return operation.Case(path_parameters=places, body=next(bodies, {}), media_type="application/json")

    def check(self, case, **request):
        with rolled_back():
            response = case.call(headers=self.headers, **request)
        case.validate_response(response, checks=CHECKS)
        return response


@contextmanager
def only_reaching(url, monkeypatch):
    """Fails, before anything is sent, if the server looks up or dials anything else."""
    strays, look_up, connect = [], socket.getaddrinfo, socket.socket.connect

    def require(is_allowed, target):
        if not is_allowed:
            strays.append(target)
            raise OSError(f"The test does not allow {target}")

    def look_up_loopback(host, *arguments, **options):
        require(host == "127.0.0.1", host)
        return look_up(host, *arguments, **options)

    def connect_to_stand_in(self, address):
        require(address == ("127.0.0.1", urlsplit(url).port), address)
        return connect(self, address)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    monkeypatch.setattr(socket.socket, "connect", connect_to_stand_in)
    yield
    assert strays == []


@pytest.fixture
def tour(sky, settings, monkeypatch):
    bodies = furnish(sky, settings, monkeypatch)
    # As Django's test client does, or the test's transaction would end with the first request.
    for signal in (signals.request_started, signals.request_finished):
        signal.disconnect(close_old_connections)
    with only_reaching(sky.cloud.url, monkeypatch):
        yield Tour(sky.api.token, bodies)
    for signal in (signals.request_started, signals.request_finished):
        signal.connect(close_old_connections)


def blend(good, generated, random):
    """Some of the generated values in a good body, so that they get past the first checks."""
    if not (isinstance(good, dict) and isinstance(generated, dict)):
        return generated
    share = min(0.5, 2 / max(len(generated), 1))
    taken = [
        name for name in generated if random.random() < (0.7 if isinstance(good.get(name), dict) else share)
    ]
    return good | {name: blend(good.get(name), generated[name], random) for name in taken}


def harmless(path, body):
    """Only two fields make a request reach out. Both are pointed at loopback."""
    if isinstance(body, dict) and "/webhooks/" in path and "url" in body:
        return body | {"url": f"{WEBHOOK_URL}{body['url']}"}
    if isinstance(body, dict) and "/backends/" in path and str(body.get("type")).lower() in backend_types():
        return body | {"type": "aws"}
    return body


def fuzz(tour, operation):
    good = tour.good_case(operation)
    has_input = operation.body or operation.query
    cases = st.one_of(operation.as_strategy(mode) for mode in GenerationMode if has_input or mode.is_positive)

    @settings(
        max_examples=(DEPTH or 4) if has_input else 1,
        derandomize=not DEPTH,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(case=cases, random=st.randoms(use_true_random=True))
    def run(case, random):
        case.headers.pop("Authorization", None)
        if random.random() < 0.9:
            case.path_parameters = good.path_parameters
        if random.random() < 0.7 and case.media_type == good.media_type == "application/json":
            case.body = blend(good.body, case.body, random)
        case.body = harmless(operation.path, case.body)
        tour.check(case)

    run()


def test_no_answer_is_a_500_or_off_the_schema(tour, api, subtests):
    for operation in tour.operations:
        with subtests.test(operation.label):
            case = tour.good_case(operation)
            file = (
                {"data": {"file": (BytesIO(ARCHIVE), digest(ARCHIVE))}}
                if "/upload_" in operation.path
                else {}
            )
            response = tour.check(case, **file)
            assert (response.status_code == 200) != (operation.path in NEVER_SUCCEED), response.text
            fuzz(tour, operation)

    with subtests.test("The description's examples, in their order"):
        for path, examples in EXAMPLES.items():
            for body in examples.values():
                api.post(path.format(project_name="main"), body)
