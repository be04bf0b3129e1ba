"""Holds what dstackd says of each task against what the task did on the hosts."""

from dataclasses import dataclass

ENDINGS = {
    "succeeds": ("done", "done_by_runner"),
    "fails": ("failed", "container_exited_with_error"),
    "times_out": ("terminated", "max_duration_exceeded"),
    "stopped": ("terminated", "terminated_by_user"),
    "withdrawn": ("terminated", "terminated_by_user"),
    "aborted": ("aborted", "aborted_by_user"),
}


@dataclass(frozen=True)
class Evidence:
    # From the hosts.
    starts: int
    gpus: int
    shared_a_gpu: bool
    printed_all: bool
    # From dstackd.
    submissions: int
    status: str
    reason: str | None
    exit_status: int | None
    log: bytes


def find_violations(task, seen):
    may_be_cut_short = task.kind in ("withdrawn", "times_out")  # Even before its first line.
    if seen.starts > 1 or (seen.starts == 0 and not may_be_cut_short):
        yield f"started {seen.starts} times"
    if seen.submissions != 1:
        yield f"has {seen.submissions} submissions"
    if (seen.status, seen.reason) != ENDINGS[task.kind]:
        yield f"ended {seen.status}, {seen.reason}"
    if task.kind in ("succeeds", "fails") and seen.exit_status != task.exit_status:
        yield f"shows the exit status {seen.exit_status}, not {task.exit_status}"
    if not seen.printed_all and not may_be_cut_short:
        yield "was cut short"
    if seen.printed_all and seen.gpus != task.gpus:
        yield f"had {seen.gpus} GPUs, not {task.gpus}"
    if seen.shared_a_gpu:
        yield "had a GPU taken by another task"
    if seen.log != (task.output if seen.printed_all else task.output[: len(seen.log)]):
        yield f"has a log of {len(seen.log)} bytes that is not the {len(task.output)} that it printed"


def find_leftovers(host):
    """For a host that is still in its fleet, and has no jobs."""
    commands = [line for line in host.commands() if "docker_engine" not in line]
    if len(commands) != 1 or ".pyz" not in commands[0]:
        yield f"the processes {commands}, and not just its agent"
    yield from (f"the folder {path}" for path in host.home.glob(".dstackd-agent/*/*/*"))
