from runs.specs.base import UnixUser
from runs.specs.run import RunSpec
from runs.specs.task import TaskConfiguration
from tests.support.spec_cases import only_problem, parse

SPEC = """
configuration:
  type: task
  image: a
  retry: false
  max_duration: 0
  env: {TOKEN: hunter2}
  registry_auth: {username: bob, password: hunter2}
profile: {name: team, retry: true, max_duration: 1h, max_price: 2}
"""


def test_the_configuration_overrides_the_profile_even_with_false_or_zero():
    merged = parse(RunSpec, SPEC).merged_profile
    assert (merged.name, merged.retry, merged.max_duration, merged.max_price) == ("team", False, 0, 2)
    assert merged.creation_policy == "reuse-or-create"


def test_the_merged_profile_follows_a_copy_and_is_not_dumped():
    spec = parse(RunSpec, SPEC)
    assert spec.merged_profile.max_price == 2
    copy = spec.model_copy(update={"configuration": TaskConfiguration(image="a", max_price=3)})
    assert copy.merged_profile.max_price == 3
    assert "merged_profile" not in copy.model_dump()


def test_a_printed_spec_shows_no_secret():
    assert "hunter2" not in repr(parse(RunSpec, SPEC))


def test_a_dynamo_router_rules_out_a_profiles_retry():
    text = """
    configuration: {type: service, port: 80, image: a, groups: [{replicas: 1, router: {type: dynamo}}]}
    profile: {retry: true}
    """
    assert "cannot have `retry`" in only_problem(RunSpec, text)


def test_a_task_without_groups_has_one():
    task = TaskConfiguration(commands=["run"], nodes=3)
    assert [(group.name, group.nodes, group.commands) for group in task.node_groups] == [("0", 3, ["run"])]
    assert task.node_count == 3


def test_a_user_is_a_name_or_an_id():
    assert UnixUser.parse("0:staff") == UnixUser(uid=0, groupname="staff")
    assert UnixUser.parse("bob:20") == UnixUser(username="bob", gid=20)
    assert UnixUser.parse("bob") == UnixUser(username="bob")
