"""Signing in with a token: the throttle, the events and the session's life."""

from datetime import timedelta
from functools import partial

import pytest
from django.db.models import F
from django.test import Client
from django.utils import timezone

from dstackd.core.actions.sign_ins import FAILURES_PER_NAME, FAILURES_PER_SOURCE, WINDOW, sign_in_with_token
from dstackd.core.actions.tokens import create_token, revoke_tokens
from dstackd.core.actions.users import create_user
from dstackd.core.errors import Refused
from dstackd.core.models import Event, GlobalRole, SignInAttempt, Token
from tests.core.api.rows import everything_stored
from tests.core.racing import at_once
from tests.support.browser import text_of

TOKENS_PAGE = "/admin/core/token/"


@pytest.fixture
def ann(db):
    return create_user("ann", global_role=GlobalRole.USER, actor=None)


@pytest.fixture
def token(ann):
    return create_token(ann, "laptop", actor=None)


def sign_in(secret, name="ann", *, address="192.0.2.1", browser=None, **fields):
    form = {"username": name, "password": secret, **fields}
    return (browser or Client()).post("/admin/login/", form, REMOTE_ADDR=address)


def fail(times, name="ann", *, address="192.0.2.1"):
    for _ in range(times):
        with pytest.raises(Refused, match="not the name and token"):
            sign_in_with_token(name, "wrong", address=address, source=address)


def test_a_user_signs_in_with_their_name_and_a_working_token(admin, ann, token):
    refusal = text_of(sign_in(token.secret, "admin"))
    assert "not the name and token" in refusal
    assert ('value="admin"' in refusal, token.secret in refusal) == (True, False)
    assert sign_in("ann", token.secret).status_code == sign_in("\0", "\0").status_code == 200
    assert sign_in(f" {token.secret}\n", next=TOKENS_PAGE).url == TOKENS_PAGE
    assert {sign_in(token.secret, next=url).url for url in ("//other.test/", "/admin/\n")} == {"/admin/"}

    assert token.secret not in everything_stored()
    assert set(Event.objects.filter(message__startswith="Sign").values_list("message", "targets__name")) == {
        ("Sign-in from 192.0.2.1 failed", "admin"),
        ("Signed in from 192.0.2.1 with the token 'laptop'", "ann"),
    }
    assert sign_in(token.secret, browser=Client(enforce_csrf_checks=True)).status_code == 403


@pytest.mark.parametrize("ending", ["revoked", "expired"])
def test_a_session_ends_with_its_token_and_no_other(ann, token, ending):
    doomed, spared = Client(), Client()
    sign_in(token.secret, browser=doomed)
    sign_in(create_token(ann, actor=None).secret, browser=spared)
    assert doomed.get(TOKENS_PAGE).status_code == 200

    if ending == "revoked":
        revoke_tokens([token.row.id], actor=ann)
    else:
        Token.objects.filter(id=token.row.id).update(expires_at=timezone.now())

    assert doomed.get(TOKENS_PAGE).url.startswith("/admin/login/")
    assert spared.get(TOKENS_PAGE).status_code == 200
    assert "may have expired" in text_of(sign_in(token.secret))


def test_an_address_is_held_back_for_a_while_even_with_the_right_token(token):
    fail(FAILURES_PER_SOURCE - 1, "nobody")
    assert sign_in(token.secret).status_code == 302  # This forgives nothing.
    fail(1)

    before, refusal = everything_stored(), sign_in(token.secret)
    assert (refusal.status_code, "Too many sign-ins" in refusal.text) == (429, True)
    assert 0 < int(refusal["Retry-After"]) <= WINDOW.total_seconds()
    assert everything_stored() == before
    assert sign_in(token.secret, address="::ffff:192.0.2.1").status_code == 429
    assert sign_in(token.secret, address="192.0.2.2").status_code == 302

    SignInAttempt.objects.update(made_at=F("made_at") - WINDOW - timedelta(seconds=1))
    assert sign_in(token.secret).status_code == 302
    assert not SignInAttempt.objects.exists()


def test_an_ipv6_network_counts_as_one_address(token):
    for host in range(FAILURES_PER_SOURCE):
        sign_in("wrong", address=f"2001:db8::{host}")
    assert sign_in(token.secret, address="2001:db8::ffff").status_code == 429
    assert sign_in(token.secret, address="2001:db8:0:1::1").status_code == 302


def test_a_name_under_attack_leaves_each_address_one_try(token):
    for host in range(FAILURES_PER_NAME - 1):
        fail(1, address=f"198.51.100.{host}")
    assert sign_in(token.secret, address="198.51.100.1").status_code == 302

    assert [sign_in("wrong").status_code for _ in range(2)] == [200, 429]
    assert sign_in("wrong", "bob").status_code == 200
    assert sign_in(token.secret, address="192.0.2.2").status_code == 302


def test_a_stranger_at_the_same_address_cannot_lock_out_a_known_browser(token, client):
    sign_in(token.secret, browser=client)
    client.post("/admin/logout/")
    fail(FAILURES_PER_SOURCE)

    assert sign_in("wrong", "admin", browser=client).status_code == 429  # It is known for one name only.
    assert sign_in(token.secret, browser=client).status_code == 302
    statuses = [sign_in("wrong", browser=client).status_code for _ in range(FAILURES_PER_SOURCE + 1)]
    assert statuses == [200] * FAILURES_PER_SOURCE + [429]


def test_attempts_at_once_do_not_pass_the_limit(transactional_db):
    def attempt(name):
        with pytest.raises(Refused) as refusal:
            sign_in_with_token(name, "wrong", address="192.0.2.1", source="192.0.2.1")
        return "not the name and token" in str(refusal.value)

    fail(FAILURES_PER_SOURCE - 1)
    assert sum(at_once([partial(attempt, f"u{number}") for number in range(8)])) <= 1


def test_only_a_browser_is_sent_on_from_the_front_door(client):
    assert client.get("/", headers={"Accept": "text/html,*/*"}).url == "/admin/"
    assert client.get("/", headers={"Accept": "*/*"}).status_code == 200
