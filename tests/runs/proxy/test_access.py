"""Tokens and rate limits."""

import base64
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from runs.proxy.limits import Buckets, limits_for
from runs.specs.rate_limits import RateLimit
from tests.runs.proxy.marks import shares_server
from tests.support.waiting import wait_until

pytestmark = shares_server


def test_only_members_get_in_and_at_once(service, new_user):
    callers = {
        None: 401,
        "Basic YTpi": 401,
        "Bearer \xff": 403,
        new_user(is_member=False)[1]: 403,
        new_user(is_member=True)[1]: 200,
    }
    assert {each: service.call("/?tag=guarded", Authorization=each).status for each in callers} == callers
    assert service.seen("guarded") == 1


def test_taking_a_right_away_works_within_seconds(server, service, new_user):
    users = [new_user(is_member=True) for _ in range(3)]
    assert [service.call(Authorization=token).status for _, token in users] == [200] * 3

    server.api.post("/api/users/refresh_token", {"username": users[0][0]})
    server.api.post("/api/projects/main/remove_members", {"usernames": [users[1][0]]})
    server.api.post("/api/users/update", {"username": users[2][0], "global_role": "user", "active": False})

    wait_until(lambda: {service.call(Authorization=token).status for _, token in users} == {403}, timeout=20)


def test_a_viewer_and_an_expired_token_are_refused_and_use_is_noted(server, service, new_user):
    (viewer, as_viewer), (user, as_user) = (new_user(is_member=True) for _ in range(2))
    assert [service.call(Authorization=token).status for token in (as_viewer, as_user)] == [200] * 2
    wait_until(lambda: server.api.post("/api/users/tokens/list", {"username": user})[0]["last_used_at"])

    members = [{"username": viewer, "project_role": "viewer"}]
    server.api.post("/api/projects/main/add_members", {"members": members})
    holder = f"SELECT id FROM core_user WHERE name = '{user}'"
    server.query(f"UPDATE core_token SET expires_at = now() WHERE user_id IN ({holder})")

    wait_until(lambda: {service.call(Authorization=token).status for token in (as_viewer, as_user)} == {403})
    assert "role 'user'" in service.call(Authorization=as_viewer).message
    assert "expired" in service.call(Authorization=as_user).message


def test_unknown_tokens_share_their_queries(server, service):
    server.query("CREATE SEQUENCE reads")
    server.query(
        "ALTER TABLE core_token RENAME TO counted; "
        "CREATE VIEW core_token AS SELECT * FROM counted WHERE (SELECT nextval('reads')) > 0"
    )
    began = time.monotonic()
    try:
        with ThreadPoolExecutor(50) as pool:
            tokens = [f"Bearer {secrets.token_hex(24)}" for _ in range(200)]
            statuses = set(pool.map(lambda token: service.call(Authorization=token).status, tokens))
        [[reads]] = server.query("SELECT last_value FROM reads")
    finally:
        server.query("DROP VIEW core_token; DROP SEQUENCE reads; ALTER TABLE counted RENAME TO core_token")
    most = max(100, 50 * (time.monotonic() - began))  # Requests that a busy machine spreads out share less.
    assert (statuses, 1 < reads < most) == ({403}, True)


def test_an_open_service_sees_its_own_keys_and_no_token_of_the_server(open_service, new_user):
    def seen(authorization):
        return open_service.call(Authorization=authorization).json["headers"].get("authorization")

    for own in (None, "Basic YTpi", "Bearer sk-own", f"Bearer {secrets.token_hex(24)}"):
        assert seen(own) == own
    _, just_made = new_user(is_member=False)
    basic = "Basic " + base64.b64encode(f"me:{open_service.api.token}".encode()).decode()
    for ours in (basic, just_made, just_made.replace("Bearer", "token "), open_service.api.token):
        assert seen(ours) is None


def test_a_limit_admits_its_burst_across_web_processes(server, service):
    def statuses(path, key, count=4, **headers):
        urls = [server.url, server.hasty_url] * count
        return [service.call(path, url=url, X_Key=key, **headers).status for url in urls[:count]]

    assert statuses("/limited", "a", Authorization=None) == [401] * 4  # These use nothing up.
    assert statuses("/limited?tag=limited", "a", 6) == [200, 200, 200, 429, 429, 429]
    assert statuses("//%6cimited/x", "a") == [429] * 4
    assert statuses("/limited/less", "a") == statuses("/other", "a") == [200] * 4
    assert statuses("/limited", "b") == statuses("/limited", None) == [200, 200, 200, 429]
    assert statuses("/once", "a", 2) == statuses("/once", "a", 2, X_Forwarded_For="192.0.2.1") == [200, 429]
    assert service.call("/limited", X_Key="a", x_key="new").status == 400
    assert service.seen("limited") == 3
    refusal = service.call("/limited", X_Key="a")
    assert 0 < int(refusal.headers["Retry-After"]) <= 120
    assert "under /limited, with a burst of 2" in refusal.message


PREFIXES = {
    "/": ["/"],
    "/api": ["/"],
    "/api/x": ["/api/"],
    "/api/deep": ["/api/deep"],
    "//api///x": ["/api/"],
    "/%61pi%2Fx": ["/api/"],
    "/x/../api/.": ["/", "/api/"],
    "/./api/": ["/", "/api/"],
    "/api/%2e%2e/x": ["/api/", "/"],
    "/%C3%A9t%C3%A9": ["/été"],
}


@pytest.mark.parametrize(("path", "expected"), PREFIXES.items())
def test_the_longest_prefix_counts_however_the_path_is_written(path, expected):
    limits = [RateLimit(prefix=prefix, rps=1) for prefix in ("/api/", "/api/deep", "/", "/été")]
    assert [limit.prefix for limit in limits_for(limits, path.encode())] == expected


def test_a_bucket_refills_at_its_rate_and_the_oldest_is_forgotten():
    buckets, limit, admitted = Buckets(capacity=2), RateLimit(rps=2, burst=1), []
    for now in (0, 0, 0, 0.25, 0.5, 0.75, 100, 100, 100):
        if buckets.wait_for("a", limit, now=now) <= 0:
            buckets.take("a", limit, now=now)
            admitted.append(now)
    assert admitted == [0, 0, 0.5, 100, 100]

    for key in "bc":
        assert buckets.wait_for("a", limit, now=100) > 0
        buckets.take(key, limit, now=100)
    assert buckets.wait_for("a", limit, now=100) <= 0
