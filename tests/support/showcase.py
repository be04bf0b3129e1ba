"""A made-up estate of 200 GPUs with a history, for screenshots.

No server dials its hosts, which pass for other servers' own machines, nor its one backend, which is deleted.
A link that never expires keeps them from falling silent. An embedded server forgets links as it starts, so
fill that one while it runs, with its settings in the environment:

    python manage.py shell -c "from tests.support.showcase import fill_showcase; fill_showcase()"
"""

import random
from datetime import timedelta
from itertools import count
from uuid import uuid4

from django.db import transaction
from django.test import override_settings
from django.utils import timezone

from backends.models import Account
from backends.offers import Gpu, Hardware
from backends.resources import CpuArch, GpuVendor
from dstackd.core.actions.projects import create_project
from dstackd.core.actions.users import create_user
from dstackd.core.models import GlobalRole, Member, User
from dstackd.usage.ledger import catch_up
from dstackd.usage.models import Entry, Mark, Reading
from dstackd.usage.overview import Level
from dstackd.usage.readings import PERIODS
from fleets.models import BlockClaim, Fleet, Link, PriceChange, UsageSample
from runs.actions import apply_run
from runs.models import Run
from runs.specs.run import RunSpec
from runs.statuses import JobReason
from tests.support.api import task
from tests.support.estate import BARE_FLEET
from tests.support.history import past_instance, past_launch, past_run, past_sample, save
from tests.support.passes import schedule_project

HOUR = timedelta(hours=1)
SAMPLED_EVERY = 2 * HOUR  # Only for the ledger: a month at the real rate would be millions of rows.

# Project: its users, and what they call their runs.
TEAMS = {
    "language": ("lm-1 lm-2 lm-3 lm-ci", "pretrain sft dpo eval-mmlu distill"),
    "vision": ("cv-1 cv-2 cv-ci", "detector diffusion clip-tune segment"),
    "speech": ("asr-1 asr-2", "asr-tune tts vocoder"),
}
# Project, fleet, hosts, GPUs in each, their kind, and a host's price.
FLEETS = [
    ("language", "h100", 12, 8, Gpu(GpuVendor.NVIDIA, "H100", 80 * 1024), 18.4),
    ("language", "h200", 2, 8, Gpu(GpuVendor.NVIDIA, "H200", 141 * 1024), 24.8),
    ("vision", "a100", 6, 8, Gpu(GpuVendor.NVIDIA, "A100", 80 * 1024), 9.6),
    ("vision", "mi300x", 2, 8, Gpu(GpuVendor.AMD, "MI300X", 192 * 1024), 15.2),
    ("speech", "l40s", 6, 4, Gpu(GpuVendor.NVIDIA, "L40S", 48 * 1024), 3.4),
]
# Host: for how many hours it has been down, and how.
DOWN = {
    "l40s-4": (3, {"unreachable": True, "status_message": "Connection timed out."}),
    "a100-5": (14, {"health": "failure", "problems": ["GPU 3 has uncorrected memory errors"]}),
}
FAILURES = [
    {"reason": JobReason.EXITED_WITH_ERROR, "exit_status": 1},
    {"reason": JobReason.EXITED_WITH_ERROR, "exit_status": 137, "message": "It ran out of memory."},
    {"reason": JobReason.CREATING_CONTAINER_ERROR, "message": "The registry has no image 'lab/train:v41'."},
    {"reason": JobReason.LOG_QUOTA_EXCEEDED},
]
# Project, run, minutes waited, and its configuration. None of them fits.
QUEUE = [
    ("language", "pretrain-70b", 95, {"nodes": 12, "resources": {"gpu": "H100:8"}}),
    ("vision", "diffusion-xl", 41, {"nodes": 6, "resources": {"gpu": "A100:8"}}),
    ("language", "long-context", 12, {"resources": {"gpu": "H200:8"}}),
    ("speech", "asr-large", 4, {"nodes": 6, "resources": {"gpu": "L40S:4"}}),
]


@transaction.atomic
def fill_showcase(*, days=35):
    """The database must have a global admin, who owns the projects. Any earlier usage is worked out anew."""
    _Showcase(days).fill()


class _Showcase:
    def __init__(self, days):
        self.now = timezone.now()
        self.start = self.now - timedelta(days=days)
        self.random, self.numbers = random.Random(7), count(100)
        self.rows, self.samples = [], []
        self.machines = []  # Each with the time until which it was up.
        self.jobs = []  # Each as its project's id, its start, its end and its GPUs.
        self.admin = User.objects.filter(global_role=GlobalRole.ADMIN).earliest("created_at")
        self.projects = {name: create_project(name, owner=self.admin, actor=None) for name in TEAMS}
        self.users = {name: [self._member(name, it) for it in TEAMS[name][0].split()] for name in TEAMS}

    def fill(self):
        link = Link.objects.create(seen_at=self.now + timedelta(days=3650))
        for project, name, hosts, gpus, kind, price in FLEETS:
            fleet = self._fleet(project, name, "ssh", is_cluster=True)
            for number in range(hosts):
                self._add_host(
                    past_instance(fleet, number, _hardware(kind, gpus), self.start, price=price), link
                )
        self._add_bursts()
        save(*self.rows, *self.samples)
        Entry.objects.all().delete()
        Mark.objects.all().delete()
        with override_settings(METRICS_INTERVAL=SAMPLED_EVERY):
            catch_up(now=self.now)
        UsageSample.objects.filter(allocation__instance__project__in=self.projects.values()).delete()
        self._add_queue()
        self._add_readings()

    def _member(self, project, name):
        user = create_user(name, global_role=GlobalRole.USER, actor=None)
        Member.objects.create(project=self.projects[project], user=user)
        return user

    def _fleet(self, project, name, kind, **fields):
        spec = BARE_FLEET | {"configuration": {"name": name, "nodes": "0.." if kind == "cloud" else None}}
        project = self.projects[project]
        return Fleet.objects.create(
            project=project, name=name, kind=kind, spec=spec, created_at=self.start, **fields
        )

    def _add_host(self, host, link):
        hours_down, trouble = DOWN.get(host.name, (0, {}))
        held = {"link_id": link.id, "local_machine_id": uuid4(), "runs_containers": True}
        for name, value in (trouble | held).items():
            setattr(host, name, value)
        self.rows += [host, PriceChange(instance=host, since=self.start, price=host.hourly_price)]
        self.machines.append((host, self.now - hours_down * HOUR))
        size = min(host.total_blocks, (8, 4, 8, 2, 8, 1)[host.number % 6])
        for first in range(0, host.total_blocks, size):
            self._keep_busy(host, range(first, first + size), self.now - hours_down * HOUR)

    def _keep_busy(self, host, blocks, until):
        moment = self.start
        while moment < until:
            end = moment + self.random.lognormvariate(1.2 + len(blocks) / 8, 0.7) * HOUR
            self._add_run(host, blocks, moment, end if end < until else until if until < self.now else None)
            pause = 1.2 + 5 * self._quiet(end) ** 3
            moment = end + self.random.expovariate(1 / pause) * HOUR * (host.fleet.name != "h200")

    def _quiet(self, moment):
        """From 0, three hours ago and at that time of each day, to 1 at night and on two days a week."""
        hours = (self.now - moment) / HOUR
        return 1 if hours // 24 % 7 in (3, 4) else abs((hours + 9) % 24 - 12) / 12

    def _add_run(self, host, blocks, start, end):
        project = host.project.name
        name = f"{self.random.choice(TEAMS[project][1].split())}-{next(self.numbers)}"
        failure = self.random.choice(FAILURES) if end and self.random.random() < 0.08 else {}
        allocation, *rest = past_run(
            host, blocks, self.random.choice(self.users[project]), name, start, end, **failure
        )
        self.rows += [allocation, *rest]
        self.jobs.append((host.project_id, start, end or self.now + HOUR, len(blocks)))
        if end is None:
            host.status = "busy"
            self.rows += [BlockClaim(instance=host, block=it, allocation=allocation) for it in blocks]
        for step in range(((end or self.now) - start) // SAMPLED_EVERY + 1):
            percent = 0 if self.random.random() < 0.11 else 92
            self.samples.append(
                past_sample(allocation, start + step * SAMPLED_EVERY, [percent] * len(blocks))
            )

    def _add_bursts(self):
        """On most days a few machines are rented for some hours."""
        fleet = self._fleet("language", "burst", "cloud")
        account = Account.objects.create(project=fleet.project, name="aws", deleted_at=self.now)
        for day in range((self.now - self.start).days):
            for number in range(self.random.randrange(4) if day else 3):
                end = self.now - (24 * day + 2 + self.random.uniform(0, 3)) * HOUR
                start = end - self.random.uniform(3, 7) * HOUR
                machine = past_instance(fleet, number, _hardware(FLEETS[0][4], 8), start, end, price=31.5)
                self.rows += [machine, past_launch(machine, account)]
                self.machines.append((machine, end))
                self._add_run(machine, range(8), start + HOUR / 20, end - HOUR / 12)

    def _add_queue(self):
        for project, name, minutes, fields in QUEUE:
            retry = {"on_events": ["no-capacity"], "duration": "30d"}
            spec = RunSpec.model_validate(task("python train.py", name=name, retry=retry, **fields))
            user = self.random.choice(self.users[project])
            run = apply_run(self.projects[project], spec, was_planned=bool, actor=user)
            since = self.now - timedelta(minutes=minutes)
            Run.objects.filter(id=run.id).update(submitted_at=since, triggered_at=since)
        for project in self.projects.values():
            schedule_project(project.id, now=timezone.now())

    def _add_readings(self):
        Reading.objects.all().delete()
        for period in PERIODS.values():
            jobs = [job for job in self.jobs if job[2] > self.now - period.length - period.step]
            save(
                *(
                    Reading(step=period.step, start=start, looks=1, sums=self._levels(jobs, start))
                    for start in period.starts(self.now)
                    if start > self.start
                )
            )

    def _levels(self, jobs, moment):
        levels = {project.id: dict.fromkeys(Level._fields, 0) for project in self.projects.values()}
        for machine, up_until in self.machines:
            if machine.created_at <= moment < (machine.finished_at or self.now + HOUR):
                levels[machine.project_id]["idle" if moment <= up_until else "down"] += machine.total_blocks
                levels[machine.project_id]["spend"] += machine.hourly_price
        for project_id, start, end, gpus in jobs:
            if start <= moment < end:
                levels[project_id]["busy"] += gpus
                levels[project_id]["idle"] -= gpus
        for project, _, minutes, _ in QUEUE:
            levels[self.projects[project].id]["queued"] += moment > self.now - timedelta(minutes=minutes)
        for project_id, start, _, gpus in jobs:  # By day, big runs wait for a while.
            waited = gpus / 3 * (1 - self._quiet(start)) * HOUR
            levels[project_id]["queued"] += start - waited <= moment < start
        return {project_id.hex: list(level.values()) for project_id, level in levels.items()}


def _hardware(gpu, count):
    return Hardware(24 * count, 256 * 1024 * count, 8000 * 1024, (gpu,) * count, CpuArch.X86)
