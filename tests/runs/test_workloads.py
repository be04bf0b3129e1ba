import json
import subprocess
from string import Template

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fleets.models import Allocation
from runs.interpolation import as_env_template
from runs.job_specs import shell_script
from tests.support.api import latest

SCRIPTS = {
    "they share one shell": (["cd /tmp", "A=1", "echo $A $PWD"], "1 /tmp\n", 0),
    "the first failure stops them": (["echo a", "(exit 7)", "echo b"], "a\n", 7),
    "an `or` rescues only its own command": (["false", "false || echo b"], "", 1),
    "one may end in an ampersand": (["echo a &", "wait", "echo b"], "a\nb\n", 0),
    "one may be or end in a comment": (["# first", "echo a # then", "", "echo b;"], "a\nb\n", 0),
    "one may have several lines": (["cat <<EOF\nit's\nEOF\n", "echo b"], "it's\nb\n", 0),
    "set -e works": (["set -e\nfalse\necho a", "echo b"], "", 1),
}
VALUES = {
    "a variable": ("${HOME}/bin", "/home/bin"),
    "a bare variable": ("$HOME", "$HOME"),
    "an escaped variable": ("$${HOME}", "${HOME}"),
    "dollars in a password": ("pa$$word$", "pa$$word$"),
    "a secret": ("a${{secrets.hub-1}}b${{ secrets.hub-1 }}", "a!b!"),
    "an escaped reference": ("$${{ secrets.hub-1 }}", "${{ secrets.hub-1 }}"),
}


@pytest.mark.parametrize("shell", ["bash", "sh"])
@pytest.mark.parametrize(("commands", "output", "status"), SCRIPTS.values(), ids=SCRIPTS)
def test_commands_run_in_order(shell, commands, output, status):
    result = subprocess.run([shell, "-c", shell_script(commands)], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == (output, status)


@pytest.mark.parametrize(("text", "expected"), VALUES.values(), ids=VALUES)
def test_env_values_expand_only_braces(text, expected):
    assert Template(as_env_template(text, {"hub-1": "!"})).substitute(HOME="/home") == expected


@given(st.text("${}aHOME .secrt"))
def test_a_secrets_value_is_never_expanded(value):
    assert Template(as_env_template("${{ secrets.a }}", {"a": value})).substitute() == value


def test_an_entrypoint_takes_the_commands_as_arguments(api):
    job = api.plan("a b", "${{ run.args }}c", entrypoint="python3 -c 'print(1)'")["job_plans"][0]["job_spec"]
    assert job["commands"] == ["python3", "-c", "print(1)", "a b", "c"]


def test_a_member_may_use_a_secret_that_shows_nowhere_but_on_the_host(api, api_as, estate):
    estate.add_host()
    api.post("secrets/create_or_update", {"name": "hub", "value": "hunter2"})
    member = api_as("member", "user")
    run = member.submit(env={"TOKEN": "${{ secrets.hub }}"})
    estate.settle()

    assert estate.workload(run)["env"]["TOKEN"] == "hunter2"
    shown = [member.get(run), api.events(), member.plan(env={"TOKEN": "${{ secrets.hub }}"})]
    assert "hunter2" not in json.dumps(shown) + str(list(Allocation.objects.values()))


def test_a_job_gets_its_secret_whatever_white_space_is_around_the_name(api, estate):
    estate.add_host()
    api.post("secrets/create_or_update", {"name": "hub", "value": "hunter2"})
    run = api.submit(env={"TOKEN": "${{\tsecrets.hub\n}}"})
    estate.settle()
    assert estate.workload(run)["env"]["TOKEN"] == "hunter2"


def test_a_secret_deleted_before_the_start_fails_the_job_by_name(api, estate):
    estate.add_host()
    api.post("secrets/create_or_update", {"name": "hub", "value": "x"})
    run = api.submit(env={"TOKEN": "${{ secrets.hub }}"})
    api.post("secrets/delete", {"secrets_names": ["hub"]})
    estate.settle()
    assert "Secret 'hub' does not exist" in latest(api.get(run))["termination_reason_message"]


def test_jobs_that_share_a_host_get_their_own_gpus_and_cpus(api, estate):
    estate.add_host(blocks=4, gpus=4, cpus=8)
    runs = [api.submit(resources={"gpu": count}) for count in (1, 2)]
    estate.settle()
    shares = [(workload["gpus"], workload["cpus"]) for workload in map(estate.workload, runs)]
    assert shares == [([0], [0, 1]), ([1, 2], [2, 3, 4, 5])]


def test_a_secret_that_grows_after_submit_fails_its_job_instead_of_the_host(api, estate):
    estate.add_host()
    api.post("secrets/create_or_update", {"name": "hub", "value": "x"})
    run = api.submit(env={f"V{number}": "${{ secrets.hub }}" for number in range(600)})
    api.post("secrets/create_or_update", {"name": "hub", "value": "x" * 60_000})
    estate.settle()
    assert "`env` is over the limit" in latest(api.get(run))["termination_reason_message"]
