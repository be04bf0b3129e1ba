"""The one door for writes: rows, their events and their nudges, in one transaction."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cache
from typing import Any, TypeVar
from uuid import UUID

from django.db import models, transaction
from django.utils import timezone

from dstackd.core.bulk import insert_rows, update_rows, update_version
from dstackd.core.models import Event, EventTarget, Stateful, Subject, TargetKind, User
from dstackd.core.nudges import LEASES, Channel, Nudge, Task, send_nudges
from dstackd.core.prepared import prepared
from dstackd.core.tallies import stepping
from dstackd.core.text import storable

Row = TypeVar("Row", bound=models.Model)


class Conflict(Exception):
    """Another writer changed a row after it was loaded. Nothing was written: load and decide again."""


class IllegalStep(Exception):
    """A status change that the lifecycle does not have. Always a bug."""


@contextmanager
def atomic_changes(actor: User | None = None) -> Iterator["Changes"]:
    """Open a transaction, and write what was gathered as it ends. No actor means the server itself."""
    with transaction.atomic():
        changes = Changes(actor)
        yield changes
        changes.write()


class Changes:
    """Gathers writes, so that many steps of a row cost one UPDATE and many rows cost few queries.

    Rows change in memory at once. After an exception they are ahead of the database: drop them.
    """

    def __init__(self, actor: User | None) -> None:
        self._actor = actor
        self._changed_fields: defaultdict[Stateful, set[str]] = defaultdict(set)
        self._first_copies: dict[Stateful, Stateful] = {}  # Copies of one row are equal as keys.
        self._created: defaultdict[type[models.Model], list[Any]] = defaultdict(list)
        self._recorded: set[Subject] = set()
        self._nudges: dict[Nudge, None] = {}
        self._calls: defaultdict[Channel, set[UUID]] = defaultdict(set)
        self._last_event_at: datetime | None = None

    def transition(self, row: Stateful, status: str, *, why: str = "", **fields: object) -> None:
        """Change a status, if the step is legal and the row's version unchanged, and record the event."""
        self._catch_up(row)
        if status not in row.STEPS.get(row.status, ()):
            raise IllegalStep(f"{row._meta.model_name} {row.id} cannot go from {row.status} to {status}")
        step = f"{row.status} -> {status}" + (f" ({why})" if why else "")
        message = f"{row.KIND.capitalize()} status changed: {step}"
        self._add_event(message, [row], status=status, previous_status=row.status)
        stepping.send(type(row), row=row, status=status)
        self._set(row, fields | {"status": status})

    def update(self, row: Stateful, **fields: object) -> None:
        """Change other fields, if the row's version is unchanged. With no fields, only check and raise it."""
        if "status" in fields:
            raise IllegalStep("a status changes only through `transition`")
        self._catch_up(row)
        self._set(row, fields)

    def create(self, row: Row) -> Row:
        """A row whose id the database chooses never learns it."""
        self._created[type(row)].append(row)
        return row

    def record(self, message: str, *subjects: Subject) -> None:
        """The event is about the first subject. A new row's first event tells its first status."""
        row = subjects[0]
        if isinstance(row, Stateful) and row._state.adding and row not in self._recorded:
            self._add_event(message, subjects, status=row.status)
        else:
            self._add_event(message, subjects)

    def nudge(self, task: Task, subject_id: UUID) -> None:
        self._nudges[task, subject_id] = None

    def wake_link(self, instance_id: UUID) -> None:
        self._calls[Channel.LINK].add(instance_id)

    def wake_leases(self) -> None:
        """An instance has come, is going, or is to be reached another way."""
        self.wake_link(LEASES)

    def wake_followers(self, allocation_id: UUID) -> None:
        self._calls[Channel.OUTPUT].add(allocation_id)

    def wake_proxies(self, run_id: UUID) -> None:
        self._calls[Channel.ROUTES].add(run_id)

    def wake_probers(self, job_id: UUID) -> None:
        self._calls[Channel.PROBES].add(job_id)

    def write(self) -> None:
        # Updates go first, since they may vacate a unique key. One order of tables and rows avoids deadlocks.
        groups: defaultdict[str, list[Stateful]] = defaultdict(list)
        for row in self._changed_fields:
            groups[row._meta.label].append(row)
            if row.KIND == TargetKind.RUN:
                self._calls[Channel.RUNS].add(row.id)
        for _, rows in sorted(groups.items()):
            self._write_updates(rows)
        for new_rows in self._created.values():
            insert_rows(new_rows)
        if self._nudges or self._calls:
            transaction.on_commit(lambda: send_nudges(self._nudges, self._calls), robust=True)

    def _add_event(self, message: str, subjects: Sequence[Subject], **step: str) -> None:
        event = Event(message=storable(message), actor=self._actor, recorded_at=self._event_time(), **step)
        self.create(event)
        self._recorded.add(subjects[0])
        for subject in subjects:
            self.create(EventTarget.of(subject, event))

    def _catch_up(self, row: Stateful) -> None:
        """A row may be loaded twice, as a run is with each of its jobs. The first copy is the one written."""
        first = self._first_copies.setdefault(row, row)
        if first.version != row.version:
            raise Conflict(f"{row._meta.model_name} {row.id}")
        if first is not row:
            for name in self._changed_fields.get(first, ()):
                setattr(row, name, getattr(first, name))

    def _set(self, row: Stateful, fields: dict[str, object]) -> None:
        for name, value in fields.items():
            setattr(row, name, value)
            setattr(self._first_copies[row], name, value)
        if not row._state.adding:
            self._changed_fields[row].update(fields)

    def _write_updates(self, rows: Sequence[Stateful]) -> None:
        versions = {row.id: row.version for row in rows}
        for row in rows:
            row.version += 1
        changed = {row: self._changed_fields[row] | {"version"} for row in rows}
        if len(rows) == 1:
            if not update_version(rows[0], changed[rows[0]], version=versions[rows[0].id]):
                raise Conflict(f"{rows[0]._meta.model_name} {rows[0].id}")
        elif dict(_version_locker(type(rows[0]))(versions)) == versions:
            update_rows(changed)
        else:
            raise Conflict(f"one of {len(rows)} {rows[0]._meta.verbose_name_plural}")

    def _event_time(self) -> datetime:
        """Events are listed by time, so those of one transaction never share one."""
        now = timezone.now()
        if self._last_event_at is not None:
            now = max(now, self._last_event_at + timedelta(microseconds=1))
        self._last_event_at = now
        return now


@cache
def _version_locker(model: type[Stateful]) -> Callable[[Collection[UUID]], list[tuple[UUID, int]]]:
    @prepared
    def lock(ids: Collection[UUID]) -> models.QuerySet[Stateful, tuple[UUID, int]]:
        rows = model._base_manager.filter(id__in=ids).order_by("id").select_for_update(no_key=True)
        return rows.values_list("id", "version")

    return lock
