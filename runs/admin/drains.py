"""Tells the dialog of a drain what would become of each job."""

from collections.abc import Collection, Sequence
from uuid import UUID

from django.dispatch import receiver
from django.utils import timezone
from django.utils.html import format_html

from dstackd.core.admin.cells import badge
from dstackd.core.admin.sections import Section, Table, link
from dstackd.core.models import Project
from fleets.admin.instances import previewing_drain
from fleets.statuses import Drain
from runs.decisions.drains import Fate
from runs.maintenance.preview import Move, preview_drain
from runs.models import Job, Run


@receiver(previewing_drain)
def preview_tables(project: Project, instance_ids: Collection[UUID], **_: object) -> list[Section]:
    now = timezone.now()
    moves = preview_drain(project, instance_ids, Drain.MOVABLE, now=now)
    tables = [_table("What would happen", moves, project)]
    if any(move.fate is Fate.STAY for move in moves):
        of_all = preview_drain(project, instance_ids, Drain.ALL, now=now)
        tables.append(_table("If all are requeued", of_all, project))
    return tables


def _table(title: str, moves: Sequence[Move], project: Project) -> Section:
    rows = [
        (_job(it.job, project), it.job.run.user.name, it.instance_name, _fate(it), _room(it)) for it in moves
    ]
    return Table(
        title, ("job", "user", "instance", "it", "room elsewhere"), rows, if_empty="No job is there."
    )


def _job(job: Job, project: Project) -> str:
    """An importer's run has no page that the host's owner may open."""
    return link(Run, job.run_id, job.name) if job.project_id == project.id else f"{job.project}/{job.name}"


def _fate(move: Move) -> str:
    return {
        Fate.REPLACE: "is replaced, then stopped" if move.has_room else "stays until it can be replaced",
        Fate.REQUEUE: "is stopped, and goes back to the queue",
        Fate.STAY: "runs to its end",
        Fate.ENDING: "is ending already",
    }[move.fate]


def _room(move: Move) -> str:
    if move.has_room is None:
        return "-"
    return format_html("{} {}", badge("yes", "good") if move.has_room else badge("no", "bad"), move.room)
