"""Events, and what every list shares: pages and a fixed number of queries."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from dstackd.core.actions.projects import create_project
from dstackd.core.actions.secrets import set_secret
from dstackd.core.actions.users import add_public_key, create_user
from dstackd.core.changes import atomic_changes
from dstackd.core.models import Event, Member, Project, User
from dstackd.core.ssh_keys import generate_key_pair
from fleets.models import Fleet, Instance

EVENTS = "/api/events/list"


@pytest.fixture
def ann(api_as):
    return api_as("ann", "user")


@pytest.fixture
def ids(admin, project, ann):
    """Leaves one event for each subject, which its message names."""
    fleet = Fleet(project=project, name="fleet")
    subjects = {
        "main": project,
        "lab": create_project("lab", owner=admin, actor=None),
        "admin": admin,
        "ann": User.objects.get(name="ann"),
        "fleet": fleet,
        "instance": Instance(project=project, fleet=fleet, name="instance"),
    }
    Event.objects.all().delete()
    for name, subject in subjects.items():
        with atomic_changes({"main": admin, "lab": subjects["ann"]}.get(name)) as changes:
            changes.record(name, subject)
    return {name: str(subject.id) for name, subject in subjects.items()}


FILTERS = {
    "none": ({}, "main lab admin ann fleet instance"),
    "a target": ({"target_projects": ["main"]}, "main"),
    "any of several": ({"target_users": ["admin", "ann"]}, "admin ann"),
    "a fleet alone": ({"target_fleets": ["fleet"]}, "fleet"),
    "a fleet and its parts": ({"within_fleets": ["fleet"]}, "fleet instance"),
    "a project and its contents": ({"within_projects": ["main"]}, "main fleet instance"),
    "every filter holds": ({"within_projects": ["main"], "include_target_types": ["project"]}, "main"),
    "an actor": ({"actors": ["admin"]}, "main"),
    "the server": ({"actors": [None]}, "admin ann fleet instance"),
    "an actor or the server": ({"actors": ["ann", None]}, "lab admin ann fleet instance"),
}


@pytest.mark.parametrize(("filters", "expected"), FILTERS.values(), ids=FILTERS.keys())
def test_events_are_filtered(api, ids, filters, expected):
    by_id = {name: [ids.get(value, value) for value in values] for name, values in filters.items()}
    assert api.events(**by_id) == expected.split()


def test_users_see_the_events_of_their_projects_and_of_themselves(ann, ids):
    Project.objects.update(is_public=True)
    assert ann.events() == ["main", "ann", "fleet", "instance"]
    assert ann.events(within_projects=[ids["lab"]]) == ann.events(target_users=[ids["admin"]]) == []
    Member.objects.filter(user=ids["ann"]).delete()
    assert ann.events() == ["ann"]


def test_an_event_with_two_targets_is_listed_once_and_outlives_them(api, api_as):
    api_as("bob", "admin").post("/api/projects/main/remove_members", {"usernames": ["bob"]})
    api.post("/api/users/delete", {"users": ["bob"]})
    api.post("/api/projects/delete", {"projects_names": ["main"]})
    events = api.post(EVENTS, {"include_target_types": ["project", "user"]})
    (event,) = [event for event in events if event["message"] == "Member bob removed"]
    assert (event["actor_user"], event["is_actor_user_deleted"]) == ("bob", True)
    targets = [(target["name"], target["is_project_deleted"]) for target in event["targets"]]
    assert targets == [("main", True), ("bob", None)]


def add_rows(admin, project, numbers):
    for number in numbers:
        user = create_user(f"user-{number}", global_role="user", actor=admin)
        create_project(f"project-{number}", owner=user, is_public=True, actor=user)
        Member.objects.create(project=project, user=user)
        set_secret(project, f"secret-{number}", "value", actor=user)
        add_public_key(admin, generate_key_pair("key").public, name=None)


PAGED = {
    "events": (Event, "recorded_at", "id"),
    "users": (User, "created_at", "id"),
    "projects": (Project, "created_at", "project_id"),
}


@pytest.mark.parametrize("ascending", [True, False])
@pytest.mark.parametrize("kind", PAGED)
def test_pages_lose_and_repeat_nothing_where_times_are_equal(api, admin, project, kind, ascending):
    model, time, key = PAGED[kind]
    add_rows(admin, project, range(6))
    model.objects.filter(id__in=model.objects.order_by("id").values("id")[1:6]).update(
        **{time: timezone.now()}
    )
    expected = [str(row.id) for row in model.objects.order_by(time, "id")]
    seen, body = [], {"ascending": ascending, "limit": 2}
    while len(seen) <= len(expected) and (page := api.post(f"/api/{kind}/list", body)):
        seen += [row[key] for row in page]
        body |= {f"prev_{time}": page[-1][time], "prev_id": page[-1][key]}
    assert seen == (expected if ascending else expected[::-1])


def test_a_list_makes_as_many_queries_for_fifty_rows_as_for_one(api, api_as, admin, project):
    lists = ["/api/users/list", "/api/users/public_keys/list", "/api/projects/list", EVENTS]
    callers = {"global admin": api, "project admin": api_as("boss", "admin")}

    def count(caller, path):
        with CaptureQueriesContext(connection) as queries:
            callers[caller].post(path)
        return len(queries)

    calls = [(who, path) for who in callers for path in [*lists, "/api/projects/main/get", "secrets/list"]]
    add_rows(admin, project, [0])
    for_one = {call: count(*call) for call in calls}
    add_rows(admin, project, range(1, 50))
    assert {call: count(*call) for call in calls} == for_one
