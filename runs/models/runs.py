from datetime import datetime, timedelta
from functools import cached_property
from uuid import UUID

from django.db import models
from django.db.models import Q

from dstackd.core.models import Project, Stateful, TargetKind, User
from dstackd.core.models.base import choices_of
from fleets.models import Allocation, Fleet, Instance
from runs.decisions.dependencies import HeldFor
from runs.job_specs import JobSpec
from runs.models.code import Upload
from runs.models.parameter_sweeps import ParameterSweep
from runs.specs.run import RunSpec
from runs.statuses import FINAL_JOB_STATUSES, JOB_STEPS, RUN_STEPS, JobReason, JobStatus, RunReason, RunStatus

_SUBMITTED = Q(status="submitted")


class RunQuerySet(models.QuerySet["Run"]):
    def existing(self) -> "RunQuerySet":
        return self.filter(deleted_at=None)

    def unfinished(self) -> "RunQuerySet":
        return self.filter(finished_at=None)

    def with_names(self) -> "RunQuerySet":
        """Also loads the names of the project, user and fleet, and nothing else of them."""
        own = [field.name for field in Run._meta.fields]
        return self.select_related("project", "user", "fleet").only(
            *own, "project__name", "user__name", "fleet__name"
        )

    def locked(self) -> "RunQuerySet":
        """For users' actions, which must not lose a race. One order, so that two cannot deadlock."""
        return self.order_by("id").select_for_update(no_key=True, of=["self"])


class Run(Stateful):
    """Whoever changes one of its jobs also raises its version, so the version guards them all."""

    KIND = TargetKind.RUN
    STEPS = RUN_STEPS

    project = models.ForeignKey(Project, models.PROTECT, related_name="runs", db_index=False)
    user = models.ForeignKey(User, models.PROTECT, related_name="runs")
    fleet = models.ForeignKey(Fleet, models.PROTECT, null=True, related_name="+")
    spec = models.JSONField()
    given_spec = models.JSONField(null=True, help_text="As its user gave it, if a policy changed it.")
    repo_name = models.CharField(max_length=200)
    uploads = models.ManyToManyField(Upload, related_name="runs")
    priority = models.PositiveSmallIntegerField()
    deployment_num = models.PositiveIntegerField(default=0)

    status = models.CharField(max_length=16, choices=choices_of(RunStatus))
    reason = models.CharField(max_length=64, choices=choices_of(RunReason), blank=True)
    retry_count = models.PositiveIntegerField(
        default=0, help_text="Retries in a row. It sets the next pause."
    )
    error_count = models.PositiveSmallIntegerField(default=0, help_text="Passes in a row that crashed on it.")

    # A run that ends before it is released keeps these two.
    held_for = models.CharField(
        max_length=8, choices=choices_of(HeldFor), blank=True, db_default="", default=""
    )
    hold_note = models.TextField(blank=True, db_default="", default="")
    is_awaited = models.BooleanField(
        db_default=False, default=False, help_text="Others must hear of its end."
    )
    parameter_sweep = models.ForeignKey(
        ParameterSweep, models.PROTECT, null=True, related_name="runs", db_index=False
    )
    member_num = models.PositiveIntegerField(null=True, help_text="Its place in its parameter sweep.")

    submitted_at = models.DateTimeField()
    triggered_at = models.DateTimeField(
        help_text="Its place in the queue: its submission, or latest trigger."
    )
    resume_at = models.DateTimeField(null=True, help_text="While it is pending: the next retry or trigger.")
    processed_at = models.DateTimeField()
    due_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    deleted_at = models.DateTimeField(null=True)

    objects = RunQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["project", "name"], condition=Q(deleted_at=None), name="one_run_per_name"
            ),
            models.CheckConstraint(
                condition=Q(deleted_at=None) | Q(finished_at__isnull=False),
                name="only_finished_runs_are_deleted",
            ),
        ]
        # The partial ones keep finished runs from slowing live ones.
        indexes = [
            models.Index(fields=["due_at"], condition=Q(due_at__isnull=False), name="runs_due"),
            models.Index(
                fields=["project", "submitted_at", "id"], condition=Q(finished_at=None), name="runs_active"
            ),
            models.Index(fields=["project", "submitted_at", "id"], name="runs_by_project"),
            models.Index(fields=["submitted_at", "id"], name="runs_by_time"),
            models.Index(fields=["finished_at"], condition=Q(status="failed"), name="runs_failed"),
            models.Index(
                fields=["parameter_sweep", "status"],
                condition=Q(parameter_sweep__isnull=False),
                name="members_by_status",
            ),
            models.Index(
                fields=["parameter_sweep", "held_for", "member_num"],
                condition=Q(parameter_sweep__isnull=False, finished_at=None),
                name="members_by_turn",
            ),
        ]

    @cached_property
    def run_spec(self) -> RunSpec:
        return RunSpec.model_validate(self.spec)

    @property
    def is_service(self) -> bool:
        return bool(self.spec["configuration"]["type"] == "service")

    @property
    def hold_explanation(self) -> str:
        """What it is held for, or why it has failed while it was."""
        return self.hold_note if self.reason in ("", RunReason.JOB_FAILED) else ""

    @property
    def inactivity_duration(self) -> timedelta | None:
        seconds = self.spec["configuration"].get("inactivity_duration")
        return None if seconds is None else timedelta(seconds=seconds)


class JobQuerySet(models.QuerySet["Job"]):
    def current(self) -> "JobQuerySet":
        return self.filter(superseded=False).order_by("replica_num", "job_num")

    def waiting(self) -> "JobQuerySet":
        return self.filter(status=JobStatus.SUBMITTED, awaited=None)

    def unlocked(self) -> "JobQuerySet":
        """Locks them. One that is locked is about to stop waiting, and waiting for it could deadlock."""
        return self.select_for_update(no_key=True, skip_locked=True, of=["self"])


class Job(Stateful):
    """One submission of a job. A retry adds a row and supersedes this one."""

    KIND = TargetKind.JOB
    STEPS = JOB_STEPS

    project = models.ForeignKey(Project, models.PROTECT, related_name="+", db_index=False)
    run = models.ForeignKey(Run, models.CASCADE, related_name="jobs", db_index=False)
    replica_num = models.PositiveIntegerField()
    job_num = models.PositiveIntegerField()
    submission_num = models.PositiveIntegerField()
    deployment_num = models.PositiveIntegerField()
    superseded = models.BooleanField(default=False)
    spec = models.JSONField()

    demand = models.JSONField()
    shape = models.CharField(max_length=32, help_text="A digest of the demand.")
    lane = models.CharField(max_length=32, blank=True, db_default="", default="")
    turn = models.BigIntegerField(db_default=0, default=0, help_text="In its lane.")
    retry_window_from = models.DateTimeField()
    wait_until = models.DateTimeField(help_text="From then on, finding no room fails it.")
    # The scheduler writes these three to a whole queue at once, apart from the version.
    waits_for = models.TextField(blank=True)
    expected_at = models.DateTimeField(null=True, help_text="Its estimated start, while it waits.")
    is_reserving = models.BooleanField(db_default=False, default=False, help_text="Room is held for it.")
    time_limit = models.DurationField(null=True, help_text="Its `max_duration`, and the time to stop it.")
    is_preemptible = models.BooleanField(db_default=False, default=False)
    is_requeued = models.BooleanField(db_default=False, default=False, help_text="Its room was taken away.")
    gpu_count = models.PositiveSmallIntegerField(
        db_default=0, default=0, help_text="Held, or being launched."
    )
    gpu_name = models.CharField(max_length=200, blank=True, db_default="", default="")

    failed_launches = models.PositiveIntegerField(default=0, help_text="It sets the next pause.")
    launch_after = models.DateTimeField(null=True, help_text="Until then it takes only existing instances.")
    awaited = models.ForeignKey(
        Instance,
        models.PROTECT,
        null=True,
        related_name="+",
        db_index=False,
        help_text="Held for it, until all of its replica's are up.",
    )
    allocation = models.OneToOneField(Allocation, models.PROTECT, null=True, related_name="job")
    placement = models.JSONField(null=True, help_text="Where it ran, as the client reads it.")
    price = models.FloatField(default=0, help_text="In dollars an hour.")
    has_volumes = models.BooleanField(default=False)
    on_spot = models.BooleanField(default=False)
    earlier_cost = models.FloatField(default=0, help_text="Of the submissions before this one.")
    cost_correction = models.FloatField(
        default=0, db_default=0, help_text="For the hours before its host's price changed."
    )

    status = models.CharField(max_length=16, choices=choices_of(JobStatus), default=JobStatus.SUBMITTED.value)
    reason = models.CharField(max_length=64, choices=choices_of(JobReason), blank=True)
    message = models.TextField(blank=True)
    exit_status = models.IntegerField(null=True)

    submitted_at = models.DateTimeField()
    placed_at = models.DateTimeField(null=True)
    started_at = models.DateTimeField(null=True)
    finished_at = models.DateTimeField(null=True)
    # SSH endpoints write it apart from the version. It stays just ahead of the clock, and lapses if they die.
    attached_until = models.DateTimeField(null=True)

    # Of a service's replica.
    group = models.CharField(max_length=40, blank=True)
    revision = models.CharField(max_length=32, blank=True, help_text="A digest of what it runs, and on what.")
    is_extra = models.BooleanField(default=False, help_text="Added later, so it waits for room without end.")
    is_dismissed = models.BooleanField(default=False, help_text="It no longer counts, however it ends.")
    retry_count = models.PositiveIntegerField(default=0)
    retry_at = models.DateTimeField(null=True)
    registered_at = models.DateTimeField(null=True, help_text="Empty unless it gets requests.")
    draining_since = models.DateTimeField(null=True, help_text="Until no request of it is left.")
    # The prober writes these two apart from the version. Each result is a `ProbeResult`.
    probe_due_at = models.DateTimeField(null=True)
    probe_results = models.JSONField(default=list)

    objects = JobQuerySet.as_manager()

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["run", "replica_num", "job_num", "submission_num"], name="one_row_per_submission"
            ),
            models.UniqueConstraint(
                fields=["run", "replica_num", "job_num"],
                condition=Q(superseded=False),
                name="one_live_submission",
            ),
            models.CheckConstraint(
                condition=Q(superseded=False) | Q(finished_at__isnull=False),
                name="only_finished_jobs_are_superseded",
            ),
        ]
        indexes = [
            models.Index(
                fields=["project", "lane", "turn", "run"], condition=_SUBMITTED, name="jobs_by_turn"
            ),
            models.Index(fields=["project", "wait_until"], condition=_SUBMITTED, name="jobs_by_patience"),
            models.Index(
                fields=["project"],
                condition=_SUBMITTED & (Q(is_reserving=True) | Q(waits_for="")),
                name="jobs_reserving_or_untold",
            ),
            models.Index(fields=["project"], condition=Q(awaited__isnull=False), name="jobs_awaiting"),
            models.Index(fields=["probe_due_at"], condition=Q(probe_due_at__isnull=False), name="probes_due"),
            models.Index(fields=["submitted_at", "id"], name="jobs_by_time"),
            models.Index(fields=["finished_at"], condition=Q(placed_at__isnull=False), name="jobs_by_end"),
        ]

    @property
    def event_parent_id(self) -> UUID:
        return self.run_id

    @cached_property
    def job_spec(self) -> JobSpec:
        return JobSpec.model_validate(self.spec)

    @property
    def is_finished(self) -> bool:
        return self.status in FINAL_JOB_STATUSES

    def held_hours(self, now: datetime) -> float:
        return ((self.finished_at or now) - self.placed_at) / timedelta(hours=1) if self.placed_at else 0.0

    def total_cost(self, now: datetime) -> float:
        """Of this submission and those before it. Waiting for room is free."""
        return self.earlier_cost + self.cost_correction + self.price * self.held_hours(now)

    @property
    def last_active_at(self) -> datetime | None:
        """In the future while somebody is attached."""
        return self.started_at and max(self.started_at, self.attached_until or self.started_at)

    def next_window_from(self, now: datetime) -> datetime:
        """Where the retry window starts once it has ended. A machine that never came up does not move it."""
        return (self.finished_at or now) if self.allocation_id else self.retry_window_from
