"""Holds what dstackd says against what happened. This only judges: `evidence.py` does the reading."""

import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import pairwise

from tests.chaos.ledgers import Life

_DONE = ("done", "done_by_runner")
_FAILED = ("failed", "container_exited_with_error")
_STOPPED = ("terminated", "terminated_by_user")
_LOST = ("failed", "instance_unreachable")
_NO_MACHINE = ("failed", "failed_to_start_due_to_no_capacity")
_WITH_THE_OTHERS = ("terminated", "terminated_by_server")
# For each kind, the status of its run, and how a submission of it may end.
ENDINGS = {
    "succeeds": ("done", {_DONE}),
    "two_nodes": ("done", {_DONE}),
    "on_cloud": ("done", {_DONE}),
    "fails": ("failed", {_FAILED}),
    "times_out": ("failed", {("terminated", "max_duration_exceeded")}),
    "stopped": ("terminated", {_STOPPED}),
    "withdrawn": ("terminated", {_STOPPED}),
    "aborted": ("terminated", {("aborted", "aborted_by_user")}),
    "retried": ("terminated", {_FAILED, _STOPPED}),
    "service": ("terminated", {_STOPPED, ("terminated", "scaled_down"), _WITH_THE_OTHERS}),
}
_MAY_BE_CUT_SHORT = ("withdrawn", "times_out", "service")

# Written out, so that a wrong step in the server's own tables shows. The empty status is a new row's.
_UNDER_WAY = "pending submitted provisioning running terminating"
STEPS = {
    "run": {
        "": "submitted",
        "pending": "submitted terminating",
        **{status: _UNDER_WAY.replace(status, "") for status in ("submitted", "provisioning", "running")},
        "terminating": "terminating done failed terminated",
    },
    "job": {
        "": "submitted",
        "submitted": "provisioning terminating",
        "provisioning": "pulling terminating",
        "pulling": "running terminating",
        "running": "terminating",
        "terminating": "terminating done failed terminated aborted",
    },
    "instance": {
        "": "pending",
        "pending": "provisioning terminating",
        "provisioning": "idle terminating",
        "idle": "busy terminating",
        "busy": "idle terminating",
        "terminating": "terminated",
    },
    "fleet": {"": "active", "active": "terminating", "terminating": "terminated"},
    "volume": {"": "submitted", "submitted": "provisioning active failed", "provisioning": "active failed"},
}

_TRACEBACK = re.compile(r"^Traceback \(most recent call last\):\n(?:(?: .*)?\n)+(.*)", re.MULTILINE)
_OUTAGE = re.compile(
    r"(redis|kombu|psycopg2|django\.db)\S*\.(Connection|Operational|Interface)Error|Connection"
)


@dataclass(frozen=True)
class Submission:
    """`life` is the host's account. The rest is dstackd's."""

    id: str
    life: Life
    status: str
    reason: str | None
    message: str
    exit_status: int | None
    log: bytes

    @property
    def ending(self):
        return self.status, self.reason

    @property
    def is_victim(self):
        """A fault has ended it, as the product says that it may."""
        found_no_space = self.status == "failed" and "No space left" in self.message and not self.life.starts
        return found_no_space or (self.ending == _LOST and self.life.met_reboot)


def judge_run(order, status, submissions, *, started_ids):
    """`started_ids` are the submissions that the hosts have seen start under the run's name."""
    if order.volume:  # A cloud that throttles for long counts as having no capacity, and the run tries again.
        submissions = [it for it in submissions if it.life.starts or it.ending != _NO_MACHINE]
    has_victim = any(it.is_victim for it in submissions) and not order.retries
    expected, endings = ENDINGS[order.kind]
    # A stop may still come between a victim's end and its run's.
    if status not in ({"failed", *{expected} - {"done"}} if has_victim else {expected}):
        yield f"ended {status}"
    if len(submissions) != order.nodes and not order.retries:
        yield f"has {len(submissions)} submissions"
    if unknown := set(started_ids) - {it.id for it in submissions}:
        yield f"started as {sorted(unknown)}, which it does not list"
    for each in submissions:
        is_dragged_along = has_victim and order.nodes > 1 and each.ending == _WITH_THE_OTHERS
        if not (each.ending in endings or each.is_victim or is_dragged_along):
            yield f"has a job that ended {each.status}, {each.reason}: {each.message}"
        yield from _judge_submission(order, each, is_excused=each.is_victim or is_dragged_along)


def _judge_submission(order, seen, *, is_excused):
    life, has_exited = seen.life, seen.ending in (_DONE, _FAILED)
    must_finish = has_exited or not (is_excused or order.retries or order.kind in _MAY_BE_CUT_SHORT)
    if life.starts > 1 or (must_finish and not life.starts):
        yield f"started {life.starts} times"
    if must_finish and not life.printed_all:
        yield "was cut short"
    if has_exited and seen.exit_status != order.exit_status:
        yield f"shows the exit status {seen.exit_status}, not {order.exit_status}"
    if life.starts and order.nodes == 1 and not order.volume and len(life.gpus) != order.gpus:
        yield f"had {len(life.gpus)} GPUs, not {order.gpus}"
    # What is not on the disk yet is lost with the power, or if the job is stopped while the disk is full.
    may_lack_the_end = not has_exited and (life.met_reboot or life.met_full_disk)
    output = order.output(seen.id) if life.starts else b""
    if seen.log != (output if life.printed_all and not may_lack_the_end else output[: len(seen.log)]):
        yield f"has a log of {len(seen.log)} bytes that is not the {len(output)} that it printed"


def judge_owners(lives):
    """A job owns its GPUs, each of which is a block, from its first entry in the ledger to its last."""
    spans = defaultdict(list)
    for job_id, life in lives.items():
        for gpu in life.gpus:
            spans[life.host, gpu].append((life.first, life.last, job_id))
    for (host, gpu), owners in spans.items():
        for (_, until, owner), (since, _, rival) in pairwise(sorted(owners)):
            if since < until:
                yield f"GPU {gpu} of {host} had two owners, {owner} and {rival}."


def judge_history(kind, steps, stored):
    """`steps` are a row's events, as pairs of statuses. `stored` are the statuses that the row has had."""
    status = ""
    for before, after in steps:
        if before != status:
            yield f"has an event from {before or 'nothing'} to {after} while it was {status or 'nothing'}"
        elif after not in STEPS[kind].get(before, "").split():
            yield f"took the illegal step from {before or 'nothing'} to {after}"
        status = after
    told = iter(after for _, after in steps)  # One write may take several steps.
    if not all(each in told for each in stored) or stored[-1:] != [status]:
        yield f"was {', '.join(stored)}, but its events tell of {', '.join(after for _, after in steps)}"


def judge_launches(tokens):
    """Each machine that there ever was has its launch's token."""
    for token, machines in Counter(tokens).items():
        if machines > 1:
            yield f"The launch {token} made {machines} machines."


def judge_log(text):
    """Celery logs a traceback when it loses Redis."""
    crashes = Counter(error for error in _TRACEBACK.findall(text) if not _OUTAGE.match(error))
    for error, times in crashes.items():
        yield f"The server's log has {times} tracebacks of {error[:200]}"
