import sys

import pytest
from django.db import connections

from dstackd.core.errors import CannotStart
from dstackd.core.policies.registry import policies_in_use, require_in_use
from dstackd.plugins import Refused
from fleets.hosts import add_hosts
from runs.models import Run
from runs.priorities import change_priority
from runs.reruns import run_again
from tests.core.policies.refusals import refusal
from tests.fleets.test_apply import fleet_spec
from tests.support.api import task
from tests.support.cloud_estate import cloud_fleet

GATEWAY = {"configuration": {"type": "gateway", "backend": "aws", "region": "us-east-1"}}
DOORS = [
    ("run", "runs/get_plan", {"run_spec": task()}),
    ("run", "runs/apply", {"plan": {"run_spec": task()}}),
    ("fleet", "fleets/get_plan", {"spec": cloud_fleet()}),
    ("fleet", "fleets/apply", {"plan": {"spec": cloud_fleet()}}),
    ("volume", "volumes/create", {"configuration": {"backend": "aws", "region": "us-east-1", "size": 1}}),
    ("gateway", "gateways/get_plan", {"spec": GATEWAY}),
    ("gateway", "gateways/apply", {"plan": {"spec": GATEWAY}, "force": True}),
    ("gateway", "gateways/create", GATEWAY),
]


def appending(command):
    return lambda proposal: proposal.spec["configuration"]["commands"].append(command)


def setting(**fields):
    return lambda proposal: proposal.spec | {"configuration": proposal.spec["configuration"] | fields}


def commands(spec):
    return spec["configuration"]["commands"]


@pytest.mark.django_db(transaction=True)
def test_every_door_asks_outside_any_transaction(api, use_policies):
    requests_connection = connections["default"]

    def refuse(proposal):
        raise Refused(f"{proposal.user} in {proposal.project}: {requests_connection.in_atomic_block}")

    use_policies(first=refuse)
    for kind, route, body in DOORS:
        assert api.refused(route, body).message == f"Policy 'first' refuses the {kind}. admin in main: False."


def test_policies_take_turns_and_a_change_is_made_once(api, use_policies):
    use_policies(second=appending("b"), first=appending("a"))
    plan = api.plan("mine", name="train")
    assert (commands(plan["run_spec"]), commands(plan["effective_run_spec"])) == (
        ["mine"],
        ["mine", "b", "a"],
    )
    run = api.post("runs/apply", {"plan": {"run_spec": plan["run_spec"]}})
    again = api.plan("mine", name="train")
    assert again["effective_run_spec"] == plan["effective_run_spec"] == run["run_spec"]
    assert again["action"] == "update"


def test_edits_and_reruns_meet_todays_policies_once(api, admin, project, estate, use_policies):
    use_policies(first=appending("then"))
    run = api.submit("mine", name="train")
    use_policies(first=appending("now"), second=setting(priority=10))
    changed = change_priority(project, 99, name="train", actor=admin)
    assert (changed.priority, commands(changed.spec)) == (10, ["mine", "then"])
    api.stop(run)
    estate.settle()
    assert commands(run_again(project, name="train", actor=admin).spec) == ["mine", "now"]


def test_a_rollback_brings_back_what_its_user_gave(api, use_policies):
    use_policies(first=appending("added"))
    for command in ("one", "two"):
        spec = task(command, name="web", type="service", port=80)
        api.post("runs/apply", {"plan": {"run_spec": spec}, "force": True})
    api.post("runs/rollback", {"run_name": "web", "deployment_num": 0})
    run = Run.objects.get()
    assert (commands(run.spec), commands(run.given_spec)) == (["one", "added"], ["one"])


def test_a_new_host_is_judged_without_changing_the_rest_again(api, admin, project, use_policies):
    def policy(proposal):
        configuration = proposal.spec["configuration"]
        if "banned.test" in configuration["ssh_config"]["hosts"]:
            raise Refused("Not that one")
        configuration["env"]["MARKS"] += "+"

    use_policies(first=policy)
    api.post("fleets/apply", {"plan": {"spec": fleet_spec("a.test", env={"MARKS": ""})}})
    with pytest.raises(Refused, match="Not that one"):
        add_hosts(project, "rack", ["banned.test"], actor=admin)
    stored = add_hosts(project, "rack", ["b.test"], actor=admin).spec["configuration"]
    assert (stored["env"], stored["ssh_config"]["hosts"]) == ({"MARKS": "+"}, ["a.test", "b.test"])


def test_looking_at_offers_asks_no_policy(api, use_policies):
    use_policies(first=lambda _: sys.exit())
    assert api.post("gpus/list", {"run_spec": task(":")})["gpus"] == []


def test_a_result_is_validated_like_a_users_spec(api, use_policies):
    for policy, words in [
        (setting(colour="red"), "its spec is not valid (configuration.colour: Unknown field"),
        (setting(priority=-1), "configuration.priority"),
        (lambda _: True, "its spec is not valid"),
        (setting(image=object()), "is not JSON"),
        (setting(image="a\0b"), "beyond the limits"),
        (setting(image="a" * 2**23), "larger than a request"),
        (setting(working_dir="here"), "must start with `/` or `~/`. The run was changed by policy 'first'."),
    ]:
        use_policies(first=policy)
        assert words in refusal(api)
    assert not Run.objects.exists()


def test_a_crash_fails_its_call_and_shows_no_secret(api, use_policies, caplog):
    for policy, error in [
        (lambda proposal: int(proposal.spec["configuration"]["env"]["KEY"]), "ValueError"),
        (lambda _: sys.exit(1), "SystemExit"),
    ]:
        use_policies(first=policy)
        message = refusal(api, env={"KEY": "hunter2"})
        assert f"Policy 'first' failed: it crashed with {error}. The run is not applied." in message
        assert "hunter2" not in message + caplog.text
    assert "test_rulings.py" in caplog.text


def test_a_plugin_that_cannot_be_loaded_is_never_passed_over(api, use_policies, settings):
    for name, words in {
        "absent": "'absent', which is not installed.*'first'",
        "theirs": "written for dstack's server",
        "broken": "cannot be loaded. ModuleNotFoundError",
        "inert": "must name a function",
        "rest_plugin": "Set DSTACKD_PLUGIN_URL",
    }.items():
        settings.PLUGINS = ("first", name)
        with pytest.raises(CannotStart, match=words):
            policies_in_use()
        assert "No run can be applied" in refusal(api)


def test_the_service_comes_last_unless_it_is_named(use_policies, settings):
    settings.PLUGINS, settings.PLUGIN_URL = ("first",), "http://127.0.0.1"
    assert list(policies_in_use()) == ["first", "rest_plugin"]
    settings.PLUGINS = ("rest_plugin", "first")
    assert list(policies_in_use()) == ["rest_plugin", "first"]


def test_the_plugins_of_a_config_file_must_be_in_use(settings):
    settings.PLUGINS = ("first",)
    require_in_use(["first"])
    with pytest.raises(Refused, match=r"lists 'rest_plugin', which .* set DSTACKD_PLUGIN_URL"):
        require_in_use(["first", "rest_plugin"])
