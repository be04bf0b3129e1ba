"""Several tokens per user, through the API and the admin."""

import re
from datetime import timedelta

import pytest
from django.db.models import F
from django.test import Client
from django.utils import timezone

from dstackd.core.actions import tokens
from dstackd.core.errors import Forbidden
from dstackd.core.models import Token, User
from dstackd.core.models.users import LAST_USE_PRECISION
from tests.core.api.rows import everything_stored
from tests.support.browser import MARKUP, Console, list_url, row_url, text_of

ME = "/api/users/get_my_user"
LIST, CREATE, REVOKE = (f"/api/users/tokens/{verb}" for verb in ("list", "create", "revoke"))
ADD_PAGE = f"{list_url(Token)}add/"


@pytest.fixture
def ann(api_as):
    return api_as("ann")


def in_days(days):
    return (timezone.now() + timedelta(days)).isoformat()


def make(api, name, **fields):
    """The reply, and the API with the new token."""
    made = api.post(CREATE, {"name": name, **fields})
    return made, api.using(token=made["token"])


def test_a_token_is_shown_once_and_revoked_alone(ann):
    made, ci = make(ann, "ci")

    listed = ci.post(LIST)
    assert [(it["name"], it["current"], it["expires_at"]) for it in listed] == [
        ("ci", True, None),
        ("default", False, None),
    ]
    assert listed[0]["created_by"] == "ann with the token 'default'"
    assert ci.token not in str(listed) + everything_stored()

    assert ann.post(REVOKE, {"ids": [made["id"]]}) == {"still_working": []}
    assert "revoked" in ci.refused(ME, status=403).message
    assert ann.events()[-2:] == [
        "Token 'ci' created by ann with the token 'default'. It never expires",
        "Token 'ci' revoked",
    ]


def test_an_expired_token_is_refused_and_still_listed(ann):
    _, brief = make(ann, "brief", expires_at=in_days(1))
    brief.post(ME)

    Token.objects.filter(name="brief").update(expires_at=timezone.now())

    assert "expired" in brief.refused(ME, status=403).message
    assert [it["expired"] for it in ann.post(LIST)] == [True, False]


def test_no_route_gives_a_token_that_outlasts_the_one_that_asks(api):
    made, brief = make(api, "brief", expires_at=in_days(2))

    assert "lasts longer" in brief.refused(CREATE, {"name": "x", "expires_at": in_days(3)}).message
    assert make(brief, "shorter", expires_at=in_days(1))[0]["expires_at"] < made["expires_at"]
    expiries = [
        make(brief, "child")[0]["expires_at"],
        brief.post("/api/users/create", {"username": "bob", "global_role": "admin"})["creds"]["expires_at"],
        brief.post("/api/users/refresh_token", {"username": "bob"})["creds"]["expires_at"],
        brief.post("/api/users/refresh_token", {"username": "admin"})["creds"]["expires_at"],
    ]
    assert expiries == [made["expires_at"]] * 4
    assert [token.expires_at is None for token in Token.objects.all()] == [False, False]


def test_revoking_names_what_was_made_with_it_even_if_a_step_is_gone(ann):
    leaked, thief = make(ann, "leaked")
    step, stepping = make(thief, "step")
    _, hidden = make(stepping, "hidden")
    make(hidden, "deeper")
    thief.post(REVOKE, {"ids": [step["id"]]})

    survivors = ann.post(REVOKE, {"ids": [leaked["id"]]})["still_working"]

    assert [it["name"] for it in survivors] == ["hidden", "deeper"]


def test_a_token_that_is_revoked_during_its_request_makes_none(ann):
    user = Token.holder_of(ann.token)
    ann.post(REVOKE, {"ids": [str(user.presented_token.id)]})
    with pytest.raises(Forbidden, match="just been revoked"):
        tokens.create_token(user, actor=user)


def test_only_a_global_admin_revokes_another_users_token(api, ann):
    own, theirs = ann.post(LIST)[0]["id"], api.post(LIST)[0]["id"]

    assert ann.refused(REVOKE, {"ids": [own, theirs]}).code == "resource_not_exists"
    assert Token.objects.count() == 2
    api.post(REVOKE, {"ids": [own]})
    ann.refused(ME, status=403)


def test_bad_names_past_times_and_too_many_are_refused(ann, monkeypatch):
    for name in ("", " ", "a\nb", "x" * 101):
        assert "1 to 100 printable" in ann.refused(CREATE, {"name": name}).message
    assert "has passed" in ann.refused(CREATE, {"name": "x", "expires_at": in_days(-1)}).message

    monkeypatch.setattr(tokens, "MAX_TOKENS_PER_USER", 2)
    make(ann, "old")
    assert "the limit" in ann.refused(CREATE, {"name": "new"}).message
    Token.objects.filter(name="old").update(expires_at=timezone.now())
    make(ann, "new")
    assert [it["name"] for it in ann.post(LIST)] == ["new", "default"]
    ann.post("/api/users/refresh_token", {"username": "ann"})


def test_use_is_written_at_first_and_then_rarely(ann, django_capture_on_commit_callbacks):
    def use():
        with django_capture_on_commit_callbacks(execute=True):
            ann.post(ME)
        return Token.objects.get(user__name="ann").last_used_at

    first = use()
    assert first is not None
    assert use() == first
    Token.objects.update(last_used_at=F("last_used_at") - LAST_USE_PRECISION)
    assert use() > first


def test_a_user_manages_their_own_tokens_in_the_admin(admin, api, ann):
    user = User.objects.get(name="ann")
    console, theirs = Console(user), admin.tokens.get()

    refused = text_of(console.post(ADD_PAGE, {"name": "a\tb", "days": "7"}))
    assert ("printable" in refused, "a\tb" in refused) == (True, True)
    shown = console.post(ADD_PAGE, {"name": MARKUP, "days": "7", "user": admin.id})
    made = Token.holder_of(re.search(r"<code>(\w+)</code>", shown.text)[1]).presented_token
    assert (made.user, round((made.expires_at - made.created_at) / timedelta(1))) == (user, 7)
    assert "no-store" in shown["Cache-Control"]
    assert console.shows_markup_as_text(list_url(Token))
    assert console.shows_markup_as_text(row_url(made))

    assert {row.user for row in console.rows(Token)} == {user}
    assert console.get(row_url(theirs)).status_code != 200
    assert console.get(list_url(User)).status_code == 403
    console.act("revoke", made, theirs)
    assert sorted(Token.objects.values_list("user__name", "name")) == [
        ("admin", "default"),
        ("ann", "default"),
    ]


def test_a_global_admin_manages_anyones_within_their_own_tokens_life(admin, api, ann):
    _, brief = make(api, "brief", expires_at=in_days(2))
    browser, user = Client(), User.objects.get(name="ann")
    browser.post("/admin/login/", {"username": "admin", "password": brief.token})

    assert "valid choice" in text_of(browser.post(ADD_PAGE, {"name": "ci", "days": "7", "user": user.id}))
    browser.post(ADD_PAGE, {"name": "ci", "days": "", "user": user.id})

    parent = admin.tokens.get(name="brief")
    assert user.tokens.get(name="ci").expires_at == parent.expires_at
    assert "still work: 'ci' of ann" in text_of(Console(admin).act("revoke", parent))
