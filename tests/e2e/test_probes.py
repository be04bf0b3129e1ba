"""Real workers probing real HTTP servers on the local fleet."""

from itertools import pairwise

import pytest

from tests.support.clients import Client, version_for
from tests.support.probed import Probed, probe
from tests.support.waiting import wait_until

in_production = pytest.mark.parametrize(
    "shared_server", [pytest.param("production", marks=pytest.mark.xdist_group("production"))], indirect=True
)


@pytest.fixture
def service(server, tmp_path):
    return Probed(server.api, tmp_path)


def test_probes_are_sent_as_written_once_an_interval_and_ps_shows_them(server, service, tmp_path):
    client = Client(version_for(server), tmp_path / "home").sign_in(server.url, server.api.token)
    header = {"name": "Authorization", "value": "Bearer ${{ env.KEY }}"}
    configuration = service.configuration(
        probe("/ask?key=${{ env.KEY }}", method="post", headers=[header], body='{"key": "${{ env.KEY }}"}'),
        probe("/slow-start", ready_after=1000),
        probe("/moved"),
        probe("/hang", timeout=600),
        env={"KEY": "k3y"},
    )
    client.apply(configuration)

    asked = service.wait_for_requests(3, path="/ask?key=k3y", method="POST", body='{"key": "k3y"}')

    assert asked[0]["headers"]["Authorization"] == "Bearer k3y"
    assert min(later["at"] - earlier["at"] for earlier, later in pairwise(asked)) >= 1
    wait_until(lambda: all(service.streaks()[:2]))
    assert "✓~××" in client.cli("ps", "-v")  # noqa: RUF001
    assert [len(service.requests(path=path)) for path in ("/elsewhere", "/hang")] == [0, 1]
    assert service.events("registered") == []


def test_a_replica_without_probes_is_registered_once_its_port_is_open(service):
    service.order("v1", "closed")
    service.apply()
    wait_until(lambda: service.streaks() == [0] and service.requests(path="start"))
    assert service.events("registered") == []

    service.order("v1", "500")

    service.wait_until_registered()
    assert service.requests(method="GET") == []


@in_production
def test_no_request_reaches_a_new_replica_until_its_probes_pass(server, service):
    answers = []

    def call():
        reply = server.api.request("/proxy/services/main/probed/work", b"", method="GET")
        answers.append((reply.status, reply.content))
        return reply.content

    service.apply(probe())
    service.wait_until_registered()
    service.order("v2", "503")
    service.apply(probe(ready_after=2), version="v2")

    # More failures than would replace a registered replica.
    wait_until(lambda: call() and len(service.requests(version="v2", path="/health")) > 3)
    assert set(answers) == {(200, b"v1")}
    service.order("v2", "200")
    wait_until(lambda: call() and service.replica(0)["status"] == "terminated")

    assert (call(), set(answers)) == (b"v2", {(200, b"v1"), (200, b"v2")})
    passed = service.requests(version="v2", path="/health", ordered="200")
    assert service.requests(version="v2", path="/work")[0]["at"] > passed[1]["at"]


FAILURES = {
    "500": "got status 500",
    "hang": "got no full answer within 2 s",
    "clogged": "got no connection within 2 s",
}


@in_production
def test_replicas_that_start_to_fail_are_replaced_and_the_sound_one_stays(service):
    service.apply(probe("/health?key=k3y", timeout=2), replicas=4)
    service.wait_until_registered(4)
    *sick, sound = [service.replica(num)["id"] for num in range(4)]

    for job_id, behaviour in zip(sick, FAILURES, strict=True):
        service.order(job_id, behaviour)

    service.wait_until_registered(7)
    jobs = {row["id"]: row for job in service.get()["jobs"] for row in job["job_submissions"]}
    assert jobs[sound]["status"] == "running"
    for job_id, problem in zip(sick, FAILURES.values(), strict=True):
        # Its first failure and its last are told. On a busy machine, any one try can run out of time.
        told = "\n".join(service.api.events(target_jobs=[job_id]))
        assert "Its probe GET /health got" in told
        assert f"probe GET /health {problem}" in told
    assert service.events("k3y") == []
