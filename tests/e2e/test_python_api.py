"""The unmodified `dstack.api`, in both versions. Each script asserts in the client's own interpreter."""

import textwrap
from uuid import uuid4

import pytest

from tests.support import waiting
from tests.support.clients import Client, version_for

PRELUDE = """
import sys
from contextlib import contextmanager
from runpy import run_path

from dstack._internal.core import errors
from dstack.api import Client, Task

waiting, url, token, name = sys.argv[1:]
wait_until = run_path(waiting)["wait_until"]
client = Client.from_config(project_name="main", server_url=url, user_token=token)
api = client.client


def wait(run, status):
    wait_until(lambda: run.refresh() or run.status.value == status, what=status)
    return run


@contextmanager
def raises(kind, words=""):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")
"""


@pytest.fixture
def script(server, tmp_path):
    client = Client(version_for(server), tmp_path)
    arguments = (waiting.__file__, server.url, server.api.token, f"api-{uuid4().hex[:8]}")
    return lambda source: client.script(PRELUDE + textwrap.dedent(source), *arguments)


def test_a_run_is_planned_updated_stopped_and_deleted(script):
    script("""
        api.secrets.create_or_update("main", name, "s3cret")
        fields = dict(
            name=name,
            env={"HIDDEN": "${{ secrets.%s }}" % name},
            commands=[r'printf "$HIDDEN \\377"', "sleep 600"],
        )
        plan = client.runs.get_run_plan(Task(**fields))
        assert plan.action.value == "create"
        assert [offer.availability.value for offer in plan.job_plans[0].offers] == ["idle"]
        run = wait(client.runs.apply_plan(plan, reserve_ports=False), "running")
        wait_until(lambda: b"".join(run.logs()) == b"s3cret \\xff")
        assert b"-> running" in b"".join(run.logs(diagnose=True))
        assert [listed.name for listed in client.runs.list()] == [name]

        stale = client.runs.get_run_plan(Task(**fields, priority=1))
        client.runs.apply_configuration(Task(**fields, priority=2), reserve_ports=False)
        assert api.runs.get("main", name).run_spec.configuration.priority == 2
        with raises(errors.ResourceExistsError, "Plan again"):
            client.runs.apply_plan(stale, reserve_ports=False)
        with raises(errors.ServerClientError, f"Stop '{name}' first"):
            api.runs.delete("main", [name])

        run.stop()
        wait(run, "terminated")
        run = client.runs.apply_configuration(Task(name=name, commands=["sleep 600"]), reserve_ports=False)
        run.stop(abort=True)
        wait(run, "terminated")
        assert api.runs.get("main", name).termination_reason == "aborted_by_user"
        api.runs.delete("main", [name])
        assert client.runs.get(name) is None
    """)


def test_fleets_secrets_and_events_are_read(script):
    script("""
        [fleet] = api.fleets.list("main")
        assert api.fleets.get("main", "local").id == fleet.id
        assert {instance.backend.value for instance in fleet.instances} == {"remote"}
        with raises(errors.ResourceNotExistsError, f"Fleet '{name}' does not exist"):
            api.fleets.get("main", name)

        secret = api.secrets.create_or_update("main", name, "s3cret")
        assert {listed.name: listed.value for listed in api.secrets.list("main")}[name] is None
        assert api.secrets.get("main", name).value == "s3cret"
        api.secrets.delete("main", [name])
        with raises(errors.ResourceNotExistsError, name):
            api.secrets.get("main", name)

        events = api.events.list(target_secrets=[secret.id], ascending=True)
        assert [(event.message, event.actor_user) for event in events] == [
            ("Secret created", "admin"),
            ("Secret deleted", "admin"),
        ], events
    """)


def test_a_user_reaches_a_project_only_as_its_member(script):
    script("""
        from dstack._internal.core.models.users import GlobalRole, ProjectRole
        from dstack._internal.server.schemas.projects import MemberSetting
        from dstack.api.server import APIClient

        def roles(project):
            return {member.user.username: member.project_role.value for member in project.members}

        api.users.create(name, GlobalRole.ADMIN)
        assert api.users.update(name, GlobalRole.USER).global_role == GlobalRole.USER
        assert api.users.get_user(name).username == name
        assert name in [user.username for user in api.users.list()]
        theirs = APIClient(url, api.users.refresh_token(name).creds.token)
        assert theirs.users.get_my_user().username == name

        assert roles(api.projects.create(name)) == {"admin": "admin"}
        with raises(errors.ResourceExistsError, name):
            api.projects.create(name)
        with raises(errors.ClientError, "Access"):
            theirs.fleets.list(name)

        assert roles(api.projects.add_member(name, name, ProjectRole.USER))[name] == "user"
        assert [project.project_name for project in theirs.projects.list()] == [name]
        assert theirs.fleets.list(name) == []
        members = [MemberSetting(username=user, project_role=ProjectRole.ADMIN) for user in ("admin", name)]
        api.projects.set_members(name, members)
        assert roles(theirs.projects.get(name)) == {"admin": "admin", name: "admin"}
        assert roles(api.projects.remove_member(name, name)) == {"admin": "admin"}
        assert theirs.projects.list() == []

        api.projects.delete([name])
        assert name not in [project.project_name for project in api.projects.list()]
    """)
