"""`dstackd up FILE...`: what `dstack apply` does, for those who have no client yet."""

import logging
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from uuid import UUID

from django.db import InterfaceError, OperationalError, connection, transaction

from dstackd.command.given_files import naming_file, read_limited
from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from dstackd.core.specs.env import EnvSentinel
from fleets.output import read_output
from runs.actions import apply_admitted
from runs.admission import admit
from runs.models import Job, Run
from runs.probes.env_references import with_probes_filled
from runs.specs.base import BaseRunConfiguration
from runs.specs.files import parse_configuration
from runs.specs.run import RunSpec
from runs.specs.service import ServiceConfiguration
from runs.statuses import JobReason, JobStatus, RunStatus

POLL_SECONDS = 0.1
RECONNECT_SECONDS = 1.0

logger = logging.getLogger(__name__)


def read_run_files(paths: Sequence[Path]) -> list[RunSpec]:
    specs: list[RunSpec] = []
    for path in dict.fromkeys(paths):
        with naming_file(path):
            spec = _read_run_file(path)
        for earlier in specs:
            if spec.run_name is not None and earlier.run_name == spec.run_name:
                raise Refused(
                    f"{path}: {earlier.configuration_path} names its run '{spec.run_name}' too. "
                    "Give each its own name."
                )
        specs.append(spec)
    return specs


def _read_run_file(path: Path) -> RunSpec:
    configuration = parse_configuration(read_limited(path))
    if not isinstance(configuration, BaseRunConfiguration):
        raise Refused(f"this is a {configuration.type}, not a run. Apply it with the dstack client.")
    for name in filter(configuration.uses, ("repos", "files")):
        raise Refused(f"`{name}` needs the dstack client, which uploads the code. Use `dstack apply`.")
    env = {name: _resolve(value) for name, value in configuration.env.items()}
    configuration = configuration.model_copy(update={"env": env})
    if isinstance(configuration, ServiceConfiguration):
        configuration = with_probes_filled(configuration)
    return RunSpec(
        run_name=configuration.name,
        configuration=configuration,
        configuration_path=os.fsencode(path).decode(errors="replace"),
    )


def _resolve(value: str | EnvSentinel) -> str | EnvSentinel:
    """As with the client, a name without a value takes the one that it has here."""
    if not isinstance(value, EnvSentinel) or value.key not in os.environ:
        return value
    try:
        return os.environb[value.key.encode()].decode()
    except UnicodeDecodeError:
        raise Refused(f"the variable {value.key} is not UTF-8 text.") from None


def apply_files(specs: Sequence[RunSpec], project: Project, user: User) -> list[Run]:
    """Apply all of them or none. A run that is active from an earlier start is picked up, not repeated."""
    admitted, runs = [], []
    for given in specs:  # Before the transaction, since a policy may take seconds.
        with naming_file(Path(given.configuration_path or "")):
            admitted.append(admit(given, project, user))
    with transaction.atomic():
        for given, spec in zip(specs, admitted, strict=True):
            with naming_file(Path(given.configuration_path or "")):
                runs.append(apply_admitted(project, spec, given, was_planned=lambda _: True, actor=user))
    return runs


def follow_runs(runs: Sequence[Run], stopping: threading.Event) -> int | None:
    """Stream the runs' output to their end, and return the first failure's status. None: interrupted."""
    followers = [_Follower(run.id) for run in runs]
    while True:
        pause = POLL_SECONDS
        try:
            for follower in followers:
                follower.catch_up(stopping)
        except (OperationalError, InterfaceError) as error:
            logger.warning("Following the runs waits for the database: %s", error)
            connection.close()
            pause = RECONNECT_SECONDS
        if all(follower.status is not None for follower in followers):
            return next((follower.status for follower in followers if follower.status), 0)
        if stopping.wait(pause):
            return None


@dataclass
class _Follower:
    run_id: UUID
    status: int | None = None
    offsets: dict[UUID, int] = field(default_factory=dict)
    ended_jobs: set[UUID] = field(default_factory=set)

    def catch_up(self, stopping: threading.Event) -> None:
        """Print what is new, and set `status` once the run is over."""
        if self.status is None:
            # Rows before output: what was final when it was read has all of its output stored.
            run = Run.objects.only("name", "status", "finished_at").get(id=self.run_id)
            jobs = run.jobs.exclude(id__in=self.ended_jobs).defer("spec", "demand", "placement")
            for job in jobs.order_by("submission_num", "job_num"):
                self._print_output(job, stopping)
            if run.finished_at is not None and not stopping.is_set():
                self.status = _conclude(run)

    def _print_output(self, job: Job, stopping: threading.Event) -> None:
        while not stopping.is_set() and (
            pieces := read_output(job.id, from_offset=self.offsets.get(job.id)).pieces
        ):
            self.offsets[job.id] = pieces[-1].offset + len(pieces[-1].data)
            with suppress(BrokenPipeError):  # Nobody reads along any more. The server serves on.
                sys.stdout.buffer.write(b"".join(piece.data for piece in pieces))
                sys.stdout.buffer.flush()
        if job.is_finished:
            self.ended_jobs.add(job.id)


def _conclude(run: Run) -> int:
    if run.status == RunStatus.DONE:
        print(f"Run {run} is done.", file=sys.stderr)
        return 0
    not_done = (job for job in run.jobs.current() if job.status != JobStatus.DONE)
    cause = next((job for job in not_done if job.reason != JobReason.TERMINATED_BY_SERVER), None)
    exit_status = cause.exit_status if cause else None
    details = [cause.reason, exit_status and f"exit status {exit_status}", cause.message] if cause else []
    print(f"Run {run} {run.status}: " + ", ".join(map(str, filter(None, details))), file=sys.stderr)
    return (exit_status or 1) if cause and cause.reason == JobReason.EXITED_WITH_ERROR else 1
