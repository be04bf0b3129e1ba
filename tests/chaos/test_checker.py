from dataclasses import replace

import pytest

from tests.chaos.checker import Evidence, find_violations
from tests.chaos.tasks import Task

TASK = Task("train", "fails", gpus=2, lines=3, seconds=0, exit_status=7)
SOUND = Evidence(1, 2, False, True, 1, "failed", "container_exited_with_error", 7, b"train\n1\n2\n3\nbye\n")
CASES = {
    "started 2 times": {"starts": 2},
    "started 0 times": {"starts": 0},
    "2 submissions": {"submissions": 2},
    "ended failed, instance_unreachable": {"reason": "instance_unreachable"},
    "exit status 1": {"exit_status": 1},
    "cut short": {"printed_all": False},
    "had 1 GPUs": {"gpus": 1},
    "taken by another": {"shared_a_gpu": True},
    "log of 12 bytes": {"log": b"train\n1\n2\n3\n"},
    "log of 16 bytes": {"log": b"train\n1\n3\n2\nbye\n"},
    "log of 18 bytes": {"log": b"train\n1\n1\n2\n3\nbye\n"},
}


def test_a_task_that_did_as_it_should_passes():
    assert list(find_violations(TASK, SOUND)) == []


@pytest.mark.parametrize(("words", "flaw"), CASES.items(), ids=CASES)
def test_each_flaw_is_caught(words, flaw):
    [violation] = find_violations(TASK, replace(SOUND, **flaw))
    assert words in violation
