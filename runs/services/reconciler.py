"""One pass over a service. Its replicas come and go one by one, where a task's jobs do so together."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property

from django.conf import settings

from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from dstackd.core.text import as_sentences
from fleets.gateways.sites import SiteState, explain_site, load_site, withdraw_site
from fleets.traffic import count_requests
from runs.decisions.probes import why_failing
from runs.decisions.replicas import Phase, Replica, decide_replicas, is_rolled_out
from runs.decisions.retry import decide_retry_count, pause_before
from runs.decisions.run_status import JobFacts, Outcome, decide_run_status
from runs.decisions.scaling import decide_count, window_of
from runs.jobs import terminate_job
from runs.models import Job, Run, Service
from runs.passes import Pass
from runs.services.registration import Registry
from runs.services.replicas import Replicas, is_moving, load_counts, store_counts
from runs.services.rollout import Rollout
from runs.statuses import JOB_PROGRESS, JobReason, JobStatus, RunReason, RunStatus

CHECK_INTERVAL = timedelta(seconds=4)  # So that every sweep finds it due.
IDLE_CHECK_INTERVAL = timedelta(seconds=30)
SLOW_START = timedelta(minutes=5)

_PHASES: dict[str, Phase] = {
    JobStatus.SUBMITTED: Phase.SUBMITTED,
    JobStatus.PROVISIONING: Phase.PROVISIONING,
    JobStatus.PULLING: Phase.PROVISIONING,
    JobStatus.RUNNING: Phase.RUNNING,
}
_NO_MACHINE = (JobReason.NO_CAPACITY, JobReason.NOT_UP_IN_TIME, JobReason.INTERRUPTED)
_STATE = ("counts", "stable_num", "halted_num", "halt_reason", "note")


class ServicePass(Pass):
    def __init__(self, changes: Changes, run: Run, jobs: list[Job], now: datetime, service: Service) -> None:
        super().__init__(changes, run, jobs, now)
        self.service = service
        self.replicas = Replicas(changes, run, jobs, now)
        self.rollout = Rollout(changes, run, service)
        self.registry = Registry(changes, service, now)

    def take(self) -> None:
        if self.follow_launches():
            return
        before = [getattr(self.service, name) for name in _STATE]
        self.follow_starts()
        self.follow_ends()
        self.enforce_limits()
        if self._is_serving:
            self._serve()
        if not self._is_serving:
            self.stop_jobs()
        if self.run.reason not in ("", RunReason.JOB_FAILED, RunReason.RETRY_LIMIT_EXCEEDED):
            self.service.note = ""
        leaving = self.jobs_in(JobStatus.TERMINATING)
        self.finish_jobs(draining_ids=self.registry.drain(self.jobs, is_abort=self.is_aborted))
        if self._is_serving and any(job.is_finished for job in leaving):  # The next replica may start.
            self.changes.nudge(Task.PROCESS_RUN, self.run.id)
        if not self._is_serving and all(job.is_finished for job in self.jobs):
            self.finish_or_resume()
        if self.run.finished_at is not None:
            self._withdraw()
        if before != [getattr(self.service, name) for name in _STATE]:
            self.service.save(update_fields=_STATE)
        self.conclude(self._next_due_at())

    def resubmit(self, *, is_retry: bool) -> None:
        self.replicas.start_afresh(self.service, self.rollout.groups, self.rollout.wanted.num)

    @property
    def _is_serving(self) -> bool:
        """Also at zero replicas. Not while it waits for its schedule."""
        return self.run.status != RunStatus.TERMINATING and not (self.run.resume_at or self.run.finished_at)

    def _serve(self) -> None:
        self.registry.admit(self.jobs)
        if failure := self._site.failure:
            self.service.note = failure
            for job in self.jobs_in(*JOB_PROGRESS):  # Also if the registry has read the gateway just before.
                terminate_job(self.changes, job, JobReason.GATEWAY_ERROR, failure)
            self.changes.transition(self.run, RunStatus.TERMINATING, why=failure, reason=RunReason.JOB_FAILED)
            return
        self._check_health()
        for job in self._counting():
            if job.status not in JOB_PROGRESS and job.retry_at is None:
                self._judge_ending(job)
        if not self._failed():
            self._follow_spec()
        self._follow_status()
        if self.service.is_on_gateway:
            self._explain_to_gateway()

    @cached_property
    def _site(self) -> SiteState:
        return load_site(self.run.id, now=self.now) if self.service.is_on_gateway else SiteState(None, True)

    def _explain_to_gateway(self) -> None:
        unready = (job for job in self.jobs_in(JobStatus.RUNNING) if job.registered_at is None)
        problem = next((why_failing(job.probe_results, times=1) for job in unready), None)
        can_wake = not any(group.listed.replicas.min for group in self.rollout.groups.values())
        why = as_sentences(f"It is {self.run.status}", self.service.note, problem)
        explain_site(self.changes, self.run.id, can_wake=can_wake, why=why)

    # Replicas that fail.

    def _check_health(self) -> None:
        for job in self.jobs_in(JobStatus.RUNNING):
            if job.registered_at is not None:
                why = why_failing(job.probe_results)
            elif self._has_run_for(job, settings.ROLLOUT_TIME_LIMIT) and self.rollout.is_on_trial(job):
                why = f"It was not ready in time. {why_failing(job.probe_results, times=1) or ''}".strip()
            else:
                continue
            if why is not None:
                if self.rollout.is_on_trial(job):
                    self.rollout.halt(f"replica {job.replica_num} was stopped. {why}")
                self.replicas.dismiss(job, JobReason.TERMINATED_BY_SERVER, why)

    def _has_run_for(self, job: Job, duration: timedelta) -> bool:
        return job.started_at is not None and self.now - job.started_at >= duration

    def _judge_ending(self, job: Job) -> None:
        reason, outcome = JobReason(job.reason), self.outcome(job)
        got_no_machine = job.is_extra and job.started_at is None and reason in _NO_MACHINE
        was_interrupted = reason is JobReason.INTERRUPTED and outcome is Outcome.TO_RETRY
        # A drain must not end a service that would have gone on without it.
        was_replacing = job.is_extra and self.replicas.moving(job.group)
        if self.rollout.is_unfinished and not self.rollout.is_current(job):
            self.replicas.dismiss(job)  # It was to be replaced anyway.
        elif self.rollout.is_on_trial(job) and not got_no_machine and not was_interrupted:
            self.rollout.halt(f"replica {job.replica_num} {_describe_ending(job)}")
            self.replicas.dismiss(job)
        elif got_no_machine or was_replacing or outcome is Outcome.TO_RETRY:
            ran_for = self.now - job.started_at if job.started_at else None
            count = decide_retry_count(job.retry_count, reason, ran_for=ran_for)
            self.changes.update(job, retry_count=count, retry_at=self.now + pause_before(count))
            self.changes.record(f"Replica has retry {count} at {job.retry_at:%Y-%m-%d %H:%M:%S} UTC", job)

    # Replicas that should come or go.

    def _follow_spec(self) -> None:
        wanted = self._scale()
        for job in self._counting():
            if self.rollout.is_current(job) and job.deployment_num != self.rollout.wanted.num:
                self.changes.update(job, deployment_num=self.rollout.wanted.num)
        by_num = {job.replica_num: job for job in self.jobs}
        replicas = [self._as_replica(job) for job in self.jobs if not (job.is_dismissed and job.is_finished)]
        steps = decide_replicas(wanted, replicas)
        for num in steps.stop:
            self.replicas.dismiss(by_num[num])
        for job in self._counting():
            if job.is_finished and job.retry_at is not None and job.retry_at <= self.now:
                self.replicas.retry(job, self.rollout.groups[job.group], self.rollout.wanted.num)
        for name, how_many in steps.start.items():
            self.replicas.start(self.rollout.groups[name], how_many, self.rollout.wanted.num, is_extra=True)
        if is_rolled_out(wanted, replicas):
            self.rollout.complete([job for job in self.jobs if self.registry.is_serving(job)])

    def _scale(self) -> dict[str, int]:
        last, counts = load_counts(self.service), {}
        if self.server_was_down or not self._site.is_counted:  # A gateway serves on, uncounted.
            last = {name: replace(count, watched_from=None) for name, count in last.items()}
        for name, group in self.rollout.groups.items():
            scaling = group.listed.scaling
            requests = count_requests(self.run.id, since=self.now - window_of(scaling)) if scaling else None
            counts[name] = decide_count(group.listed, last.get(name), requests, now=self.now)
            if name in last and (old := last[name].wanted) != counts[name].wanted:
                which = f" in group {name}" if len(self.rollout.groups) > 1 else ""
                self.changes.record(
                    f"Service scales from {old} to {counts[name].wanted} replicas{which}", self.run
                )
        store_counts(self.service, last | counts if self.rollout.is_halted else counts)
        return {name: count.wanted for name, count in counts.items()}

    def _as_replica(self, job: Job) -> Replica:
        # Only the new must be confirmed by a gateway: a blip there must not have every old one stopped.
        is_serving = self.registry.is_serving(job) if self.rollout.is_current(job) else job.registered_at
        phase = Phase.LEAVING if job.is_dismissed else _PHASES.get(job.status, Phase.ENDED)
        if phase is Phase.RUNNING and is_serving:
            phase = Phase.REGISTERED
        # A halt leaves alone those of the new version that already serve.
        is_kept = self.rollout.is_halted and phase is Phase.REGISTERED
        is_current = is_kept or self.rollout.is_current(job)
        return Replica(job.replica_num, job.group, phase, is_current, is_moving(job))

    # The run.

    def _counting(self) -> list[Job]:
        return [job for job in self.jobs if not job.is_dismissed]

    def _facts(self) -> list[JobFacts]:
        return [
            JobFacts(Outcome.TO_RETRY if job.retry_at else self.outcome(job), replica_num=job.replica_num)
            for job in self._counting()
        ]

    def _failed(self) -> list[Job]:
        """Those that end the service."""
        ended = (job for job in self._counting() if job.retry_at is None)
        return [job for job in ended if self.outcome(job) in (Outcome.FAILED, Outcome.RETRY_EXPIRED)]

    def _follow_status(self) -> None:
        run, verdict = self.run, decide_run_status(self._facts())
        if run.status == RunStatus.PENDING and verdict.status not in (
            RunStatus.PENDING,
            RunStatus.TERMINATING,
        ):
            self.changes.transition(run, RunStatus.SUBMITTED)
        self.follow_verdict(verdict)
        if (note := self._explain()) != self.service.note:
            self.service.note = note
            if note:
                self.changes.record(note, run)

    def _explain(self) -> str:
        jobs, num = self._counting(), self.run.deployment_num
        for job in self._failed():
            return f"Replica {job.replica_num} {_describe_ending(job)}"
        if self.rollout.is_halted:
            return f"Rollout of deployment {num} halted: {self.service.halt_reason}"
        who = "A replica" if all(map(self.rollout.is_current, jobs)) else f"Rollout of deployment {num}"
        for job in _without_room(jobs):
            if stuck := self.replicas.moving(job.group):
                who = f"Replica {stuck[0].replica_num}"
                return f"{who} stays on a draining host, for lack of room: {job.waits_for}"
            return f"{who} waits for room: {job.waits_for}"
        for job in self.jobs_in(JobStatus.RUNNING):
            if not job.registered_at and self._has_run_for(job, SLOW_START):
                why = why_failing(job.probe_results, times=1) or ""
                return f"Replica {job.replica_num} is not ready. {why}".strip()
        return "A replica waits for its retry" if any(job.retry_at for job in jobs) else ""

    def _withdraw(self) -> None:
        self.changes.wake_proxies(self.run.id)
        if self.service.is_on_gateway:
            withdraw_site(self.changes, self.run.id)

    def _next_due_at(self) -> datetime | None:
        if not self._is_serving:
            return (
                self.run.resume_at if all(job.is_finished for job in self.jobs) else self.now + CHECK_INTERVAL
            )
        is_at_zero = all(job.is_dismissed and job.is_finished for job in self.jobs)
        return self.now + (IDLE_CHECK_INTERVAL if is_at_zero else CHECK_INTERVAL)


def _without_room(jobs: Sequence[Job]) -> list[Job]:
    return [job for job in jobs if job.status == JobStatus.SUBMITTED and job.waits_for and not job.awaited_id]


def _describe_ending(job: Job) -> str:
    status = job.allocation.exit_status if job.allocation else None
    if job.reason in (JobReason.EXITED_WITH_ERROR, JobReason.DONE_BY_RUNNER):
        return f"exited with status {status}"
    return f"ended with {job.reason}" + (f". {job.message}" if job.message else "")
