import pytest

from runs.decisions.updates import frozen_changes
from runs.specs.run import RunSpec

TASK = {"type": "task", "commands": ["a"]}
DEV = {"type": "dev-environment", "ide": "vscode"}
SERVICE = {"type": "service", "commands": ["a"], "port": 80}
CASES = {
    "any run's priority": (TASK, {"priority": 9}, []),
    "a task's work": (TASK, {"commands": ["b"], "env": {"A": "1"}}, ["env", "commands"]),
    "a dev environment's inactivity": (DEV, {"inactivity_duration": "1h"}, []),
    "a dev environment's image": (DEV, {"image": "b"}, ["image"]),
    "a service's replicas and code": (
        SERVICE,
        {"replicas": 2, "commands": ["b"], "image": "b", "port": 81},
        [],
    ),
    "a service's auth": (SERVICE, {"auth": False}, ["auth"]),
    "the type": (TASK, SERVICE, ["type"]),
}


@pytest.mark.parametrize(("before", "change", "expected"), CASES.values(), ids=CASES)
def test_only_some_fields_change_in_place(before, change, expected):
    old, new = (RunSpec.model_validate({"configuration": fields}) for fields in (before, before | change))
    assert frozen_changes(old, new) == expected
