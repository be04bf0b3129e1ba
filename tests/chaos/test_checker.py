from dataclasses import replace

import pytest

from tests.chaos.checker import Submission, judge_history, judge_launches, judge_log, judge_owners, judge_run
from tests.chaos.ledgers import Ledgers, Life
from tests.chaos.orders import Order
from tests.chaos.sabotage import SABOTAGES, edited_files

ORDER = Order("train", "fails", gpus=2, lines=3, exit_status=7)
LIFE = Life(starts=1, gpus=frozenset("01"), printed_all=True)
SOUND = Submission("id", LIFE, "failed", "container_exited_with_error", "", 7, b"id\n1\n2\n3\nbye\n")
LOST = replace(SOUND, reason="instance_unreachable", exit_status=None)
FLAWS = {
    "started 2 times": replace(SOUND, life=replace(LIFE, starts=2)),
    "ended failed, instance_unreachable": LOST,
    "ended failed, executor_error": replace(
        SOUND, reason="executor_error", message="No space left on device"
    ),
    "exit status 1": replace(SOUND, exit_status=1),
    "cut short": replace(SOUND, life=replace(LIFE, printed_all=False)),
    "had 1 GPUs": replace(SOUND, life=replace(LIFE, gpus=frozenset("0"))),
    "log of 9 bytes": replace(SOUND, log=b"id\n1\n2\n3\n", life=replace(LIFE, met_full_disk=True)),
    "log of 13 bytes": replace(SOUND, log=b"id\n1\n3\n2\nbye\n"),
    "log of 15 bytes": replace(SOUND, log=b"id\n1\n1\n2\n3\nbye\n"),
    "log of 7 bytes": replace(LOST, log=b"id\n1\n1\n", life=replace(LIFE, met_reboot=True)),
}
ENDED = "submitted terminating terminated"
HISTORIES = {
    "while it was terminating": (
        ">submitted submitted>terminating submitted>terminating",
        "submitted terminating",
    ),
    "illegal step from submitted to done": (">submitted submitted>done", "submitted done"),
    "was submitted, terminating, terminated, but": (">submitted submitted>terminating", ENDED),
    "was submitted, running, submitted, but": (">submitted", "submitted running submitted"),
    "was submitted, but": (">submitted submitted>terminating", "submitted"),
}


def judge(*submissions, order=ORDER, status="failed", started_ids=("id",)):
    return list(judge_run(order, status, submissions, started_ids=started_ids))


def history(steps, stored):
    return list(judge_history("job", [step.split(">") for step in steps.split()], stored.split()))


def owners(*lines):
    ledgers = Ledgers()
    for line in lines:
        ledgers.take(*line.split(": "))
    return list(judge_owners(ledgers.lives))


def test_a_run_that_did_as_it_should_passes():
    assert judge(SOUND) == []


@pytest.mark.parametrize(("words", "submission"), FLAWS.items(), ids=FLAWS)
def test_each_flaw_of_a_submission_is_caught(words, submission):
    [violation] = judge(submission)
    assert words in violation


def test_each_flaw_of_a_run_is_caught():
    assert judge(SOUND, status="running") == ["ended running"]
    assert judge(SOUND, SOUND) == ["has 2 submissions"]
    assert judge(SOUND, started_ids=["id", "other"]) == ["started as ['other'], which it does not list"]
    assert "started 0 times" in judge(replace(SOUND, life=Life()))


def test_a_job_may_be_lost_to_a_reboot_that_met_it_and_then_its_run_fails():
    order = replace(ORDER, kind="succeeds")
    victim = replace(LOST, log=b"id\n", life=replace(LIFE, met_reboot=True))

    assert judge(victim, order=order) == []
    assert judge(victim, order=order, status="done") == ["ended done"]


def test_a_gpu_has_two_owners_only_if_both_were_alive_on_one_host():
    assert owners("h: started a x 0,1", "h: printed a", "h: started b y 1") == []
    assert owners("h: started a x 0", "h: started b y 1", "g: started c z 0", "h: alive a") == []
    assert owners("h: started a x 0,1", "h: started b y 1", "h: alive a") == [
        "GPU 1 of h had two owners, a and b."
    ]


def test_one_write_may_take_several_steps():
    assert history(">submitted submitted>terminating terminating>terminated", "submitted terminated") == []


@pytest.mark.parametrize(("words", "flawed"), HISTORIES.items(), ids=HISTORIES)
def test_each_flaw_of_a_history_is_caught(words, flawed):
    [violation] = history(*flawed)
    assert words in violation


def test_a_launch_makes_one_machine():
    assert list(judge_launches("aba")) == ["The launch a made 2 machines."]


def test_only_a_lost_connection_excuses_a_traceback():
    frames = "Traceback (most recent call last):\n  File x\n    y()\n"
    log = f"{frames}redis.exceptions.ConnectionError: closed\n{frames}KeyError: 1\n"

    assert list(judge_log(log)) == ["The server's log has 1 tracebacks of KeyError: 1"]


@pytest.mark.parametrize("name", SABOTAGES)
def test_each_sabotage_still_fits_the_source(name):
    for path, text in edited_files(name).items():
        compile(text, path, "exec")
