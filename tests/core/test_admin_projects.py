"""Projects, their members and their secrets in the admin."""

import pytest

from dstackd.core.actions.projects import create_project
from dstackd.core.actions.secrets import set_secret
from dstackd.core.actions.users import create_user
from dstackd.core.models import Event, GlobalRole, Member, Project, Secret
from tests.support.browser import Console, list_url, row_url, text_of


@pytest.fixture
def ann(db):
    return create_user("ann", global_role=GlobalRole.USER, email="ann@example.com", actor=None)


def roles_in(project):
    return dict(project.members.values_list("user__name", "role"))


def test_whoever_adds_a_project_is_its_admin(ann):
    console, form = Console(ann), {"name": "lab", "is_public": "on", "_continue": ""}

    response = console.post(f"{list_url(Project)}add/", form)

    lab = Project.objects.get(name="lab", is_public=True)
    assert response.url == row_url(lab)
    assert roles_in(lab) == {"ann": "admin"}
    assert "already exists" in text_of(console.post(f"{list_url(Project)}add/", form))


def test_a_project_is_handed_over_with_an_event_for_each_change(admin, api, project, ann):
    console = Console(admin)

    console.act("add_member", project, user="ANN@example.com", role="viewer")
    console.act("change_role", project.members.get(user=ann), role="admin")
    console.act("remove", project.members.get(user=admin))

    assert roles_in(project) == {"ann": "admin"}
    assert api.events()[-3:] == [
        "Member ann has the role viewer",
        "Member ann has the role admin",
        "Member admin removed",
    ]


def test_a_refused_member_comes_back_as_typed(admin, project):
    page = text_of(Console(admin).act("add_member", project, user="nobody", role="manager"))

    assert "User 'nobody' does not exist." in page
    assert 'value="nobody"' in page
    assert '<option value="manager" selected>' in page


def test_a_manager_makes_no_admin_and_unmakes_none(admin, project, ann):
    own = Member.objects.create(project=project, user=ann, role="manager")
    console = Console(ann)

    for answer in (
        console.act("change_role", own, role="admin"),
        console.act("remove", *project.members.all()),
    ):
        assert "takes the role 'admin'" in text_of(answer)
    assert roles_in(project) == {"admin": "admin", "ann": "manager"}


def test_a_public_project_shows_nothing_of_its_inside_until_it_is_joined(admin, project, ann):
    lab, console = create_project("lab", owner=admin, is_public=True, actor=admin), Console(ann)
    assert console.rows(Project) == [lab]
    assert "Project created" not in console.read(lab)
    assert console.rows(Member) == []

    console.act("join", lab, project)
    assert "Project created" in console.read(lab)
    assert (roles_in(lab)["ann"], "ann" in roles_in(project)) == ("user", False)

    console.act("leave", lab)
    assert "ann" not in roles_in(lab)


def test_a_member_sees_the_events_of_their_projects_and_their_own(admin, project, ann):
    create_project("lab", owner=ann, actor=ann)

    assert [[it.name for it in event.targets.all()] for event in Console(ann).rows(Event)] == [
        ["lab"],
        ["ann"],
    ]


def test_one_row_out_of_reach_stops_the_whole_action(project, ann):
    lab = create_project("lab", owner=ann, actor=ann)
    Member.objects.create(project=project, user=ann, role="viewer")

    page = text_of(Console(ann).act("delete", lab, project))

    assert "takes the role 'admin' in the project of 'main'" in page
    assert Project.objects.existing().count() == 2


def test_a_secret_is_set_and_never_shown(admin, project):
    console, form = Console(admin), {"project": project.id, "name": "key", "value": " first-line\r\nsecond"}

    added = text_of(console.post(f"{list_url(Secret)}add/", form, follow=True))
    assert Secret.objects.get().value == " first-line\nsecond"

    refused = text_of(console.post(f"{list_url(Secret)}add/", form))
    assert "Secret 'key' exists" in refused
    assert 'value="key"' in refused
    assert "first-line" not in added + refused

    console.act("change_value", Secret.objects.get(), value="new")
    assert Secret.objects.get().value == "new"
    console.act("delete", Secret.objects.get())
    assert not Secret.objects.exists()


def test_a_secret_goes_only_into_a_project_that_one_administers(project, ann):
    create_project("lab", owner=ann, actor=ann)
    Member.objects.create(project=project, user=ann)
    set_secret(project, "theirs", "x", actor=ann)
    console = Console(ann)

    console.post(f"{list_url(Secret)}add/", {"project": project.id, "name": "key", "value": "x"})

    assert [secret.name for secret in Secret.objects.all()] == ["theirs"]
    assert console.rows(Secret) == []
