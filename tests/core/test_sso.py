"""Single sign-on against a real provider, and what a faulty one gets."""

import json
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit
from uuid import uuid4

import pytest
from django.contrib.auth import get_user
from django.test import Client
from django.utils import timezone
from joserfc import jws, jwt
from joserfc.jwk import ECKey, KeySet, OctKey

from dstackd.core.actions.users import create_user, delete_users
from dstackd.core.models import Event, GlobalRole, Identity, Token, User
from dstackd.core.sso import calls, flow
from dstackd.core.sso.provider import check_id_token
from tests.support.browser import Console, text_of
from tests.support.sso import CLIENT_SECRET, running_provider, visit

pytestmark = pytest.mark.xdist_group("sso")


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with running_provider(tmp_path_factory.mktemp("provider")) as provider:
        provider.register("http://testserver")
        yield provider


@pytest.fixture
def provider(running, settings, db, monkeypatch):
    monkeypatch.setattr(calls, "TIME_LIMIT_SECONDS", 120)
    settings.OIDC_ISSUER, settings.OIDC_DOMAINS = running.issuer, ("lab.test",)
    settings.OIDC_CLIENT_ID, settings.OIDC_CLIENT_SECRET = "confidential", CLIENT_SECRET
    return running


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


def way_back(browser, subject="s-1", email="ann@lab.test", **options):
    return visit(browser.get("/admin/sso/", {"next": "/admin/core/token/"}).url, subject, email, **options)


def sign_on(*person, **options):
    """The user's name, or the page that refuses."""
    browser = Client()
    response = browser.get(way_back(browser, *person, **options))
    return get_user(browser).name if response.status_code == 302 else text_of(response)


def new_user(name, email, **fields):
    return create_user(name, email=email, **{"global_role": GlobalRole.USER} | fields, actor=None)


def test_a_newcomer_gets_a_plain_user_and_a_short_session(provider, client):
    assert "Continue with 127.0.0.1" in text_of(client.get("/admin/login/"))

    assert client.get(way_back(client, email="Ann.Lee@Lab.test")).url == "/admin/core/token/"

    user = get_user(client)
    assert (user.name, user.global_role, user.memberships.count()) == ("ann-lee", "user", 0)
    assert client.get("/admin/core/token/").status_code == 200
    assert client.session.get_expiry_date() <= timezone.now() + timedelta(hours=12)
    assert Event.objects.get(actor=user).message == "Signed in to the admin from 127.0.0.1 by single sign-on"


def test_the_subject_says_who_it_is_and_only_a_verified_address_links(provider):
    boss = new_user("boss", "kim@other.test", global_role=GlobalRole.ADMIN)

    assert "no verified e-mail" in sign_on("s-1", "kim@other.test", verified=False)
    assert "no verified e-mail" in sign_on("s-1", "kim@other.test", verified="false")
    assert "no verified e-mail" in sign_on("s-1", "k\N{LATIN SMALL LETTER DOTLESS I}m@other.test")
    assert sign_on("s-2", "KIM@other.test") == "boss"
    assert sign_on("s-2", "renamed@lab.test", verified=False) == "boss"
    assert "linked to another account" in sign_on("s-3", "kim@other.test")

    Console(boss).act("unlink", boss)
    assert sign_on("s-3", "kim@other.test") == "boss"
    assert User.objects.count() == 1


def test_the_same_subject_of_another_issuer_is_someone_else(provider):
    Identity.objects.create(user=new_user("old", ""), issuer="https://old.test", subject="s-1")
    assert sign_on("s-1") == "ann"


def test_who_gets_a_new_user_and_under_what_name(provider, settings):
    new_user("Ann", "twice@lab.test"), new_user("bob", "twice@lab.test")

    assert "does not name sub.lab.test" in sign_on("s-1", "ann@sub.lab.test")
    assert "Several users" in sign_on("s-1", "twice@lab.test")
    assert sign_on("s-1", "ann@lab.test") == "ann-2"
    settings.OIDC_DOMAINS = ("*",)
    assert sign_on("s-2", "admin@any.test") == "admin-2"


def test_an_inactive_user_stays_out_and_a_deleted_one_starts_afresh(provider, admin):
    assert sign_on() == "ann"
    User.objects.filter(name="ann").update(is_active=False)
    assert "'ann' is inactive" in sign_on()

    delete_users(["ann"], actor=admin)
    assert sign_on() == "ann-2"


def test_a_new_key_a_terse_id_token_and_a_public_client_all_work(provider, settings):
    assert sign_on() == "ann"
    provider.rotate_key()
    assert sign_on("terse-1", "bob@lab.test") == "bob"

    settings.OIDC_CLIENT_SECRET = "wrong"
    assert "with invalid_client" in sign_on()
    settings.OIDC_CLIENT_ID, settings.OIDC_CLIENT_SECRET = "public", None
    assert sign_on() == "ann"


def test_a_code_serves_only_the_browser_that_asked_and_only_once(provider, client, monkeypatch):
    back, other = way_back(client), Client()
    assert "begun elsewhere" in text_of(other.get(back))
    state = query_of(other.get("/admin/sso/").url)["state"]
    assert "begun elsewhere" in text_of(other.get(back))
    with_own_state = f"/admin/sso/callback/?{urlencode(query_of(back) | {'state': state})}"
    assert "with invalid_grant" in text_of(other.get(with_own_state))
    assert "with access_denied" in text_of(
        other.get(f"/admin/sso/callback/?state={state}&error=access_denied")
    )
    assert get_user(other).is_anonymous

    back = way_back(client)
    other.cookies.update({flow.COOKIE_NAME: client.cookies[flow.COOKIE_NAME].copy()})
    assert client.get(back).status_code == 302
    assert "with invalid_grant" in text_of(other.get(back))
    monkeypatch.setattr(flow, "TIME_LIMIT", timedelta(seconds=-1))
    assert "too long ago" in text_of(other.get(back))


def test_the_client_gets_a_token_for_30_days_and_the_browser_nothing(provider, client):
    def post(caller, route, body):
        return caller.post(f"/api/auth/{route}", body, "application/json")

    url = post(client, "oidc/authorize", {"local_port": 4321}).json()["authorization_url"]
    browser = Client()
    onward = browser.get(visit(url, "s-1", "ann@lab.test")).url
    assert onward.startswith("http://127.0.0.1:4321/auth/callback?")
    assert post(client, "get_next_redirect", query_of(onward)).json() == {"redirect_url": onward}
    assert post(browser, "oidc/callback", query_of(onward)).status_code == 400

    user = Token.holder_of(post(client, "oidc/callback", query_of(onward)).json()["creds"]["token"])
    token = user.presented_token
    assert (user.name, token.name, get_user(browser).is_anonymous) == ("ann", "dstack login", True)
    assert round((token.expires_at - token.created_at) / timedelta(days=1)) == 30


def test_the_way_back_is_a_public_address_of_the_server(provider, settings, client):
    def redirect_uri(host, **body):
        reply = client.post("/api/auth/oidc/authorize", body, "application/json", headers={"Host": host})
        return query_of(reply.json().get("authorization_url", "")).get("redirect_uri", reply.status_code)

    settings.CSRF_TRUSTED_ORIGINS = ["https://a.test", "https://b.test"]
    assert redirect_uri("other.test") == "https://a.test/admin/sso/callback/"
    assert redirect_uri("b.test") == "https://b.test/admin/sso/callback/"
    assert redirect_uri("a.test", base_url="https://b.test/") == "https://b.test/admin/sso/callback/"
    assert redirect_uri("a.test", base_url="https://other.test") == 400


def test_without_a_provider_it_is_off_and_says_so(db, client):
    assert client.post("/api/auth/list_providers", {}, "application/json").json()[0]["enabled"] is False
    assert "DSTACKD_OIDC_ISSUER" in text_of(client.get("/admin/sso/"))
    assert "Continue with" not in text_of(client.get("/admin/login/"))


KEY = ECKey.generate_key("P-256", {"kid": "one"})
KEYS = KeySet([KEY]).as_dict()


def id_token(key=KEY, alg="ES256", *, age=0, **changes):
    issued = int(time.time()) - age
    claims = {
        "iss": "https://id.test",
        "aud": "us",
        "sub": "s",
        "nonce": "n",
        "iat": issued,
        "exp": issued + 3600,
    }
    claims = {name: value for name, value in (claims | changes).items() if value is not None}
    registry = jws.JWSRegistry(algorithms=[alg], strict_check_header=False)
    return jwt.encode({"alg": alg, "kid": "one", "vendor": "x"}, claims, key, registry=registry)


BAD_ID_TOKENS = {
    "another key": lambda: id_token(ECKey.generate_key("P-256")),
    "a shared secret": lambda: id_token(OctKey.generate_key(), "HS256"),
    "no signature": lambda: f"eyJhbGciOiJub25lIn0.{id_token().split('.')[1]}.",
    "another issuer": lambda: id_token(iss="https://id.test/"),
    "another client": lambda: id_token(aud="them"),
    "for several, given to none": lambda: id_token(aud=["us", "them"]),
    "given to another": lambda: id_token(aud=["us", "them"], azp="them"),
    "another nonce": lambda: id_token(nonce="m"),
    "no nonce": lambda: id_token(nonce=None),
    "expired": lambda: id_token(age=7200),
    "no expiry": lambda: id_token(exp=None),
    "no subject": lambda: id_token(sub=""),
    "a subject that cannot be stored": lambda: id_token(sub="a\0"),
    "no JWT": lambda: "a.b.c",
    "missing": lambda: None,
}


@pytest.mark.parametrize("make", BAD_ID_TOKENS.values(), ids=BAD_ID_TOKENS.keys())
def test_an_id_token_must_pass_every_check(settings, make):
    settings.OIDC_CLIENT_ID = "us"
    assert check_id_token(id_token(), KEYS, issuer="https://id.test", nonce="n")["sub"] == "s"
    with pytest.raises(calls.ProviderError, match="ID token"):
        check_id_token(make(), KEYS, issuer="https://id.test", nonce="n")


@contextmanager
def faulty_provider(settings, status, body):
    """With no status, it trickles until the test is over."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status or 200)
            self.send_header("Location", self.path)
            self.end_headers()
            while not status and not over.wait(0.05):
                self.wfile.write(b" ")
            self.wfile.write(body.replace("ISSUER", settings.OIDC_ISSUER).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        settings.OIDC_ISSUER, settings.OIDC_CLIENT_ID = (
            f"http://127.0.0.1:{server.server_port}/{uuid4()}",
            "us",
        )
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield
        finally:
            over.set()
            server.shutdown()


FAULTS = {
    "did not answer": (None, ""),
    "answered 503": (503, '{"error": "<b>"}'),
    "answered 302": (302, ""),
    "sent no JSON object": (200, "<html>"),
    "calls itself 'https://other.test'": (200, '{"issuer": "https://other.test"}'),
    "names no authorization_endpoint": (
        200,
        json.dumps({"issuer": "ISSUER", "authorization_endpoint": "x:y"}),
    ),
}


@pytest.mark.parametrize("problem", FAULTS)
def test_a_faulty_provider_fails_only_that_sign_on(db, client, settings, monkeypatch, problem):
    status, body = FAULTS[problem]
    monkeypatch.setattr(calls, "TIME_LIMIT_SECONDS", 120 if status else 0.3)
    with faulty_provider(settings, status, body):
        page = text_of(client.get("/admin/sso/"))
    assert f"the provider {problem}" in page
    assert 'name="password"' in page
