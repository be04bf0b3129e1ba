import re

import pytest
from django.contrib.admin import site
from django.contrib.admin.models import LogEntry
from django.contrib.sessions.models import Session

from dstackd.core.actions.projects import create_project
from dstackd.core.actions.secrets import set_secret
from dstackd.core.actions.users import add_token, create_user, delete_users
from dstackd.core.admin.base import ReadOnlyAdmin
from dstackd.core.changes import atomic_changes
from dstackd.core.models import Event, GlobalRole, Member, Project, Token, User
from runs.models import Run
from tests.support.browser import MARKUP, Console, list_url, row_url, text_of

MODELS = [model for model, page in site._registry.items() if isinstance(page, ReadOnlyAdmin)]


@pytest.fixture
def console(admin):
    return Console(admin)


@pytest.fixture
def ann(db):
    return create_user("ann", global_role=GlobalRole.USER, actor=None)


def token_on(response):
    return re.search(r"<code>(\w+)</code>", text_of(response))[1]


def test_the_site_offers_nothing_that_does_not_apply(console):
    home = text_of(console.get("/admin/"))

    assert "| dstackd</title>" in home
    assert [text for text in ("Groups", "Change password", "View site") if text in home] == []


def test_a_new_users_token_is_shown_once_and_kept_nowhere(console, api):
    response = console.post(
        f"{list_url(User)}add/", {"name": "bob", "global_role": "user", "is_active": "on"}
    )

    token = token_on(response)
    bob = Token.holder_of(token)
    assert "no-store" in response["Cache-Control"]
    assert "messages" not in response.cookies
    assert token not in str([session.get_decoded() for session in Session.objects.all()]) + console.read(bob)
    assert api.events(target_users=[str(bob.id)]) == [
        "User created with the global role user",
        "Token 'default' created by admin. It never expires",
    ]
    assert not LogEntry.objects.exists()


@pytest.mark.parametrize(("name", "reason"), [("admin", "already exists"), ("a b", "cannot be the name")])
def test_a_refused_user_comes_back_as_typed(console, name, reason):
    form = {"name": name, "email": "typed@example.com", "global_role": "user"}

    page = text_of(console.post(f"{list_url(User)}add/", form))

    assert reason in page
    assert 'value="typed@example.com"' in page
    assert User.objects.count() == 1


def test_editing_a_user_records_who_did_it(console, admin, ann):
    console.post(row_url(ann), {"name": "renamed", "global_role": "admin", "is_active": "on"})

    assert User.objects.get(name="ann").is_global_admin
    event = Event.objects.latest("recorded_at")
    assert (event.message, event.actor) == ("User updated: admin, active", admin)

    console.post(row_url(ann), {"email": "ann@lab.test", "global_role": "admin", "is_active": "on"})
    assert Event.objects.get(message__contains="address").message.endswith("is now ann@lab.test")


def test_the_last_admin_is_neither_demoted_nor_deleted(console, admin):
    assert "no active global admin" in text_of(console.post(row_url(admin), {"global_role": "user"}))
    assert "no active global admin" in text_of(console.act("delete", admin))
    assert User.objects.get().is_staff


def test_a_token_is_refreshed_only_once_confirmed(console, ann):
    old = add_token(ann, actor=None)

    assert "stop working" in text_of(console.act("refresh_token", ann, confirmed=False))
    assert Token.holder_of(old) == ann

    new = token_on(console.act("refresh_token", ann))
    assert (Token.holder_of(old), Token.holder_of(new)) == (None, ann)


def test_admins_see_their_own_new_token_before_they_are_signed_out(console, admin):
    assert Token.holder_of(token_on(console.act("refresh_token", admin))) == admin
    assert console.get("/admin/").status_code == 302


def test_deleting_keeps_the_row_and_records_an_event(console, api, project, ann):
    console.act("delete", ann)
    console.act("delete", project)

    assert api.events()[-2:] == ["User deleted", "Project deleted"]
    assert (User.objects.count(), Project.objects.count()) == (2, 1)
    assert ann not in console.rows(User)
    assert console.rows(Project) == []


def test_a_deleted_user_never_stands_for_a_namesake(console, admin, ann):
    delete_users(["ann"], actor=admin)
    namesake = create_user("ann", global_role=GlobalRole.USER, actor=None)

    console.act("delete", ann)

    assert namesake in User.objects.existing()


def test_djangos_own_delete_is_closed(console, ann):
    console.post(f"{list_url(User)}{ann.id}/delete/", {"post": "yes"})

    assert ann in User.objects.existing()


def test_no_page_shows_a_credential(console, api, admin, project):
    secret = set_secret(project, "key", "the-secret-value", actor=admin)
    hidden = ["the-secret-value", secret.encrypted_value, admin.encrypted_ssh_private_key, admin.password]

    pages = [console.read(admin), console.read(project), *(console.get(list_url(m)).text for m in MODELS)]

    assert [text for text in [*hidden, Token.digest_of(api.token)] if text in "".join(pages)] == []
    assert console.get(list_url(User), {"password__startswith": "!"}).status_code == 400


def test_markup_in_an_event_stays_text(console, project):
    project.name = MARKUP
    with atomic_changes() as changes:
        changes.record(MARKUP, project)

    for url in (list_url(Event), row_url(Event.objects.get(message=MARKUP)), row_url(project)):
        assert console.shows_markup_as_text(url)


def test_events_are_found_by_what_they_are_about(console, admin, project, ann):
    create_project("lab", owner=admin, actor=ann)

    def found(**query):
        return [event.message for event in console.rows(Event, **query)]

    assert found(q=str(ann.id)) == ["User created with the global role user"]
    assert found(q="lab") == found(targets__project__id__exact=project.id) == ["Project created"]
    assert found(q="ann") == ["Project created", "User created with the global role user"]


def test_words_are_found_among_the_latest_events_and_a_name_among_all(console, api, monkeypatch):
    monkeypatch.setattr("dstackd.core.admin.events.MAX_SEARCHED", 1)
    for name in ("old", "new"):
        api.submit(name=name)

    def found(words):
        return {event.targets.get().name for event in console.rows(Event, q=words)}

    assert found("created") == {"new", "new-0-0"}
    assert found("old") == {"old", "old-0-0"}
    assert found("old job") == found("old 'JOB created'") == {"old-0-0"}
    assert found(f"{Run.objects.get(name='old').id} job") == {"old-0-0"}
    assert found("w-0 mai") == {"new-0-0"}


def test_a_name_means_the_newest_namesakes_in_the_visitors_own_projects(api, api_as, estate, monkeypatch):
    monkeypatch.setattr("dstackd.core.admin.events.MAX_NAMESAKES", 1)
    api_as("vic", "viewer")
    api.post("/api/projects/create", {"project_name": "other"})
    api.stop(api.submit(name="train"))
    estate.settle()
    own = api.submit(name="train")
    for name in ("train", "created"):
        api.using(project="other").submit(name=name)

    def found(words):
        events = Console(User.objects.get(name="vic")).rows(Event, q=words)
        return {str(target.subject_id) for event in events for target in event.targets.all()}

    assert own["id"] in found("train") & found("created")


@pytest.mark.parametrize("model", MODELS)
def test_any_text_can_be_searched_for(console, project, model):
    for text in ("\0", "a\0b", "0000-not-a-uuid", "f" * 32, '"', "%_\\", "\N{ROCKET}", "a " * 500):
        assert console.get(list_url(model), {"q": text}).status_code == 200


def test_a_mistyped_address_or_form_is_no_crash(console):
    responses = [
        console.get(list_url(User), {"global_role__exact": "\0"}),
        console.get(list_url(Event), {"recorded_at__gte": "soon"}),
        console.get(f"{list_url(User)}not-a-uuid/change/"),
        console.post(list_url(User), {"action": "delete", "_selected_action": "not-a-uuid"}),
        console.post(list_url(Member), {"action": "remove", "_selected_action": "not-a-number"}),
        console.get(list_url(User), {"global_role__regex": "("}),
    ]

    assert [response.status_code for response in responses] == [400, 302, 302, 400, 400, 400]


def test_every_link_of_every_filter_is_allowed(console, admin, project):
    create_project("lab", owner=admin, actor=admin)
    request = console.get(list_url(User)).wsgi_request
    lookups = [
        (page, lookup)
        for page in map(site.get_model_admin, MODELS)
        for offered in page.get_changelist_instance(request).filter_specs
        for lookup in offered.expected_parameters()
    ]

    assert len(lookups) > len(MODELS)
    assert [it for it in lookups if not it[0].lookup_allowed(it[1], "1", request)] == []


@pytest.mark.parametrize("model", [User, Project, Event])
def test_a_list_makes_as_many_queries_for_fifty_rows_as_for_one(console, admin, project, model):
    few = console.list_queries(model)
    for number in range(50):
        owner = create_user(f"user-{number}", global_role=GlobalRole.USER, actor=admin)
        create_project(f"project-{number}", owner=owner, actor=owner)

    many = console.list_queries(model)

    assert len(many) == len(few)
    assert sum(query.startswith("SELECT COUNT(*)") for query in many) <= 1
