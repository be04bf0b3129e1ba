"""What the steps of a cloud instance's loop share: its rows, its clock, and the way to write."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from backends.calls import backend_of, calling
from backends.errors import BackendError
from backends.protocol import CALL_TIMEOUT, Backend, Loss, Machine
from dstackd.core.changes import Changes, Conflict, atomic_changes
from fleets.cloud.failures import kind_of, note_failure
from fleets.decisions.terminations import Termination
from fleets.instances import begin_termination
from fleets.models import Instance, Launch
from fleets.statuses import READY_STATUSES, InstanceStatus

# A step returns how long to wait before the next, or None if there is nothing to wait for.
Pause = timedelta | None

AT_ONCE = timedelta()
CHECK_INTERVAL = timedelta(seconds=10)
LOOKS_PER_SECOND = 10


class Pass:
    instance: Instance
    launch: Launch

    def __init__(self, instance_id: UUID, now: datetime) -> None:
        self.instance_id = instance_id
        self._started = (now, time.monotonic())

    @property
    def now(self) -> datetime:
        return self._started[0] + timedelta(seconds=time.monotonic() - self._started[1])

    @property
    def backend(self) -> Backend[Any]:
        """For what calls nobody."""
        return backend_of(self.launch.account)

    @property
    def is_pending(self) -> bool:
        return self.instance.status == InstanceStatus.PENDING

    @property
    def is_answering(self) -> bool:
        return self.instance.status in READY_STATUSES and self.instance.silent_for is None

    @property
    def may_be_unlisted(self) -> bool:
        """Reads lag, and a call that got no answer may still be at work."""
        launch = self.launch
        lag = self.backend.READ_LAG + (2 * CALL_TIMEOUT if launch.unsettled_calls else AT_ONCE)
        return launch.called_at is not None and self.now < launch.called_at + lag

    def poll_interval(self) -> timedelta:
        """Short at first, as somebody waits. Longer in a crowd, whose looks would hold up its launches."""
        crowd = Instance.objects.filter(machine_due_at__isnull=False, status=self.instance.status).count()
        usual = timedelta(seconds=0.5) + self.launch.waited / 30 if self.is_pending else CHECK_INTERVAL / 5
        return min(max(usual, timedelta(seconds=crowd / LOOKS_PER_SECOND)), CHECK_INTERVAL)

    def find(self) -> Machine | None:
        with calling(self.launch.account) as backend:
            return backend.find(self.launch.ticket)

    def fail(self, cause: BackendError | Loss | None, why: str) -> Pause:
        """The instance gives back what this launch has made, and tries the next."""
        with self.writing_if_unchanged() as changes:
            note_failure(changes, self.instance, self.launch, kind_of(cause), why, now=self.now)
        return AT_ONCE

    def terminate(self, reason: Termination, why: str) -> Pause:
        with atomic_changes() as changes:
            as_seen = {"status": self.instance.status, "unreachable": self.instance.unreachable}
            for instance in Instance.objects.filter(id=self.instance_id, **as_seen).locked():
                begin_termination(changes, instance, reason, why.strip(), now=self.now)
        return AT_ONCE

    @contextmanager
    def writing(self) -> Iterator[Changes]:
        """Lock the instance, load it and its launch afresh, and save the launch at the end."""
        with atomic_changes() as changes:
            self.instance = Instance.objects.select_related("fleet").locked().get(id=self.instance_id)
            launch = Launch.objects.open().select_related("account").filter(id=self.launch.id).first()
            if launch is None:
                raise Conflict(f"launch {self.launch.id}")
            self.launch = launch
            yield changes
            launch.save()

    @contextmanager
    def writing_if_unchanged(self) -> Iterator[Changes]:
        """For a conclusion that another worker, let in by a lapsed lock, may have overtaken."""

        def progress() -> tuple[object, ...]:
            launch = self.launch
            return self.instance.hostname, launch.called_at, launch.unsettled_calls, launch.machine_id

        seen = progress()
        with self.writing() as changes:
            if progress() != seen:
                raise Conflict(f"launch {self.launch.id}")
            yield changes
