"""The loop that gets a cloud instance its machine, watches it, and gives it back.

Each step commits its intent, calls the provider, and commits the result. A worker may die between any two:
an instance has at most one open launch, and a launch closes only once the provider has no machine for it.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from uuid import UUID

from django.conf import settings

from backends.calls import backend_of, calling
from backends.errors import BackendError, Throttled, Unsure
from backends.protocol import CALL_TIMEOUT, Loss, Machine, MachineState
from dstackd.core.alarms import nudge_at
from dstackd.core.changes import Changes, Conflict, atomic_changes
from dstackd.core.nudges import Task
from dstackd.core.text import storable
from fleets.cloud.choosing import open_next_launch
from fleets.cloud.clusters import load_cluster
from fleets.cloud.failures import is_worth_repeating, kind_of, note_failure
from fleets.cloud.steps import lose_machine, note_address, wake_followers
from fleets.decisions.silence import decide_silence
from fleets.decisions.terminations import Termination
from fleets.instances import begin_termination, finish_termination
from fleets.models import Instance, Launch
from fleets.statuses import READY_STATUSES, InstanceStatus

AT_ONCE = timedelta()
CHECK_INTERVAL = timedelta(seconds=10)
LONGEST_GAP = 4 * CALL_TIMEOUT  # Between two steps, with the server up and the provider hanging.
LOOKS_PER_SECOND = 10
MAX_UNSETTLED_CALLS = 3
UNREACHABLE_LIMIT = timedelta(minutes=20)  # For a machine that its provider says is running.

_NOT_CONFIRMED = "The provider has not confirmed the machine's end:"


def due_machine_ids(now: datetime) -> list[UUID]:
    return list(Instance.objects.filter(machine_due_at__lte=now).values_list("id", flat=True))


def reconcile_machine(instance_id: UUID, *, now: datetime) -> None:
    instance = Instance.objects.filter(id=instance_id, machine_due_at__isnull=False).first()
    due_at = instance and instance.machine_due_at
    if due_at and due_at <= now:
        seen, due_at = due_at, _Pass(instance_id, now).take()
        # Whoever has asked for another look meanwhile, as by terminating it, wins.
        if not Instance.objects.filter(id=instance_id, machine_due_at=seen).update(machine_due_at=due_at):
            due_at = now
    if due_at:
        nudge_at(Task.PROCESS_MACHINE, instance_id, due_at)


class _Pass:
    """A step returns how long to wait before the next, or None if there is nothing to wait for."""

    instance: Instance
    launch: Launch

    def __init__(self, instance_id: UUID, now: datetime) -> None:
        self._instance_id = instance_id
        self._started = (now, time.monotonic())

    @property
    def now(self) -> datetime:
        return self._started[0] + timedelta(seconds=time.monotonic() - self._started[1])

    def take(self) -> datetime | None:
        pause: timedelta | None = AT_ONCE
        while pause == AT_ONCE:
            try:
                pause = self._step()
            except Throttled as error:
                pause = max(error.retry_after, timedelta(milliseconds=10))
            except BackendError as error:
                self._note_error(error)
                pause = self._poll_interval() if isinstance(error, Unsure) else CHECK_INTERVAL
        return None if pause is None else self.now + pause

    def _step(self) -> timedelta | None:
        self.instance = Instance.objects.select_related("fleet").get(id=self._instance_id)
        status = self.instance.status
        launch = self.instance.launches.open().select_related("account").first()
        if launch is None and status == InstanceStatus.PENDING:
            return self._choose()
        if launch is None:
            self._finish()
            return None
        self.launch = launch
        self._count_wait()
        if status in (InstanceStatus.PENDING, InstanceStatus.PROVISIONING) and self._is_late():
            return self._time_out()
        if status == InstanceStatus.TERMINATING or launch.failure:
            return self._give_back()
        if not launch.machine_id:
            return self._call_launch()
        return self._follow(self._find())

    def _choose(self) -> timedelta:
        cluster = load_cluster(self.instance.fleet)
        if not cluster.lets_launch(self.instance):
            return CHECK_INTERVAL
        open_next_launch(self.instance, cluster, now=self.now)
        return AT_ONCE

    def _call_launch(self) -> timedelta | None:
        """An idempotency key covers one zone, so the same call is repeated until its outcome is known."""
        if self.launch.unsettled_calls >= MAX_UNSETTLED_CALLS:
            machine = self._find()
            return self._adopt(machine) if machine else self._fail(None, "The provider gave no clear answer.")
        with self._writing():
            if self.instance.status != InstanceStatus.PENDING or self.launch.failure:
                return AT_ONCE
            self.launch.unsettled_calls += 1
            self.launch.called_at = self.now
        try:
            with calling(self.launch.account) as backend:
                machine = backend.launch(self.launch.ticket)
        except Unsure:
            raise
        except BackendError as refusal:
            return self._take_refusal(refusal)
        return self._adopt(machine)

    def _take_refusal(self, refusal: BackendError) -> timedelta | None:
        machine, doubt = None, None
        try:
            if not isinstance(refusal, Throttled):  # Clouds have been known to refuse, and make it anyway.
                machine = self._find()
        except BackendError as error:
            doubt = error
        if machine is not None:
            return self._adopt(machine)
        with self._writing_if_unchanged() as changes:
            launch = self.launch
            launch.unsettled_calls -= 1
            # A refusal that cannot be checked says nothing of an earlier call.
            if not (doubt and launch.unsettled_calls) and not is_worth_repeating(
                changes, self.instance, refusal
            ):
                if isinstance(doubt, Throttled | Unsure):  # It closes after one look that gets an answer.
                    launch.unsettled_calls, launch.called_at = 1, None
                note_failure(changes, self.instance, launch, kind_of(refusal), str(refusal), now=self.now)
                return AT_ONCE
        raise refusal

    def _find(self) -> Machine | None:
        with calling(self.launch.account) as backend:
            return backend.find(self.launch.ticket)

    def _adopt(self, machine: Machine) -> timedelta | None:
        try:
            with self._writing():
                self.launch.machine_id, self.launch.unsettled_calls = machine.id, 0
        except Conflict:
            # This worker was frozen, and another has closed the launch. The audit is the backstop.
            with suppress(BackendError), calling(self.launch.account) as backend:
                backend.terminate(self.launch.ticket)
            raise
        return self._follow(machine) if self.instance.status == InstanceStatus.PENDING else AT_ONCE

    def _follow(self, machine: Machine | None) -> timedelta | None:
        if machine is None:
            if self._is_answering():  # The provider's list lags, or its link is about to fall silent.
                return None
            if self._may_be_unlisted():
                return self._poll_interval()
            return self._lose(None, "The provider no longer has the machine.")
        if machine.state is MachineState.RUNNING:
            return self._follow_running(machine)
        if machine.state is MachineState.STARTING:
            return self._poll_interval()
        state = "" if machine.loss and machine.message else f"The machine is {machine.state}."
        return self._lose(machine.loss, f"{state} {machine.message}".strip())

    def _follow_running(self, machine: Machine) -> timedelta | None:
        is_pending = self.instance.status == InstanceStatus.PENDING
        if is_pending and machine.hostname is None:
            try:
                with calling(self.launch.account) as backend:
                    machine = backend.complete(self.launch.ticket, machine)
            except (Throttled, Unsure):
                raise
            except BackendError as error:
                return self._fail(error, str(error))
        if machine.hostname is None and is_pending:
            return self._poll_interval()
        if machine.hostname not in (None, self.instance.hostname):
            with self._writing() as changes:
                note_address(changes, self.instance, self.launch, machine)
            if is_pending:
                wake_followers(self.instance.fleet, now=self.now)
        if self.instance.unreachable and self.launch.waited >= UNREACHABLE_LIMIT + settings.HOST_TIMEOUT:
            self._terminate(Termination.UNREACHABLE, self.instance.status_message)
            return AT_ONCE
        # While its agent answers, only the audit asks the provider.
        return None if self._is_answering() else CHECK_INTERVAL

    def _lose(self, loss: Loss | None, why: str) -> timedelta:
        if self.instance.status == InstanceStatus.PENDING:
            return self._fail(loss, why)
        with self._writing() as changes:
            lose_machine(changes, self.instance, loss, why, now=self.now)
        return AT_ONCE

    def _fail(self, cause: BackendError | Loss | None, why: str) -> timedelta:
        with self._writing_if_unchanged() as changes:
            note_failure(changes, self.instance, self.launch, kind_of(cause), why, now=self.now)
        return AT_ONCE

    def _give_back(self) -> timedelta:
        if self.launch.machine_id or self.launch.unsettled_calls:
            with calling(self.launch.account) as backend:
                machine = backend.terminate(self.launch.ticket)
            if machine.state is not MachineState.GONE if machine else self._may_be_unlisted():
                return self._poll_interval()
        with self._writing_if_unchanged():
            self.launch.close(self.now)
        return AT_ONCE

    def _finish(self) -> None:
        with atomic_changes() as changes:
            for instance in Instance.objects.filter(
                id=self._instance_id, status=InstanceStatus.TERMINATING
            ).locked():
                changes.update(
                    instance, status_message=instance.status_message.partition(_NOT_CONFIRMED)[0].strip()
                )
                finish_termination(changes, instance, is_clean=True, now=self.now)
        wake_followers(self.instance.fleet, now=self.now)

    def _time_out(self) -> timedelta:
        why = (
            f"It was not up within {self.launch.waited.total_seconds():.0f} s. {self.instance.status_message}"
        )
        self._terminate(Termination.NOT_UP_IN_TIME, why.strip())
        return AT_ONCE

    def _terminate(self, reason: Termination, why: str) -> None:
        with atomic_changes() as changes:
            as_seen = {"status": self.instance.status, "unreachable": self.instance.unreachable}
            for instance in Instance.objects.filter(id=self._instance_id, **as_seen).locked():
                begin_termination(changes, instance, reason, why, now=self.now)

    def _note_error(self, error: BackendError) -> None:
        with atomic_changes() as changes:
            instance = Instance.objects.locked().get(id=self._instance_id)
            if instance.status == InstanceStatus.TERMINATING:
                message = (
                    f"{instance.status_message.partition(_NOT_CONFIRMED)[0].strip()} {_NOT_CONFIRMED} {error}"
                )
            elif instance.status == InstanceStatus.PENDING:
                message = str(error)
            else:  # What its link says of it matters more.
                return
            if (message := storable(message).strip()) != instance.status_message:
                changes.update(instance, status_message=message)
                changes.record(message, instance)

    def _count_wait(self) -> None:
        launch, now = self.launch, self.now
        waited = decide_silence(launch.waited, checked_at=launch.checked_at, now=now, longest_gap=LONGEST_GAP)
        launch.waited, launch.checked_at = timedelta() if self._is_answering() else waited, now
        launch.save(update_fields=["waited", "checked_at"])

    def _is_answering(self) -> bool:
        return self.instance.status in READY_STATUSES and self.instance.silent_for is None

    def _is_late(self) -> bool:
        limit: timedelta = settings.BOOT_TIME_LIMIT
        waited: timedelta = self.launch.waited
        return waited >= limit and bool(waited >= backend_of(self.launch.account).LEAST_BOOT_TIME_LIMIT)

    def _may_be_unlisted(self) -> bool:
        """Reads lag, and a call that got no answer may still be at work."""
        launch = self.launch
        lag = backend_of(launch.account).READ_LAG + (2 * CALL_TIMEOUT if launch.unsettled_calls else AT_ONCE)
        return launch.called_at is not None and self.now < launch.called_at + lag

    def _poll_interval(self) -> timedelta:
        """Short at first, as somebody waits. Longer in a crowd, whose looks would hold up its launches."""
        crowd = Instance.objects.filter(machine_due_at__isnull=False, status=self.instance.status).count()
        usual = timedelta(seconds=0.5) + self.launch.waited / 30
        if self.instance.status != InstanceStatus.PENDING:
            usual = CHECK_INTERVAL / 5
        return min(max(usual, timedelta(seconds=crowd / LOOKS_PER_SECOND)), CHECK_INTERVAL)

    @contextmanager
    def _writing(self) -> Iterator[Changes]:
        """Lock the instance, load it and its launch afresh, and save the launch at the end."""
        with atomic_changes() as changes:
            self.instance = Instance.objects.select_related("fleet").locked().get(id=self._instance_id)
            launch = Launch.objects.open().select_related("account").filter(id=self.launch.id).first()
            if launch is None:
                raise Conflict(f"launch {self.launch.id}")
            self.launch = launch
            yield changes
            launch.save()

    @contextmanager
    def _writing_if_unchanged(self) -> Iterator[Changes]:
        """For a conclusion that another worker, let in by a lapsed lock, may have overtaken."""

        def progress() -> tuple[object, ...]:
            launch = self.launch
            return self.instance.hostname, launch.called_at, launch.unsettled_calls, launch.machine_id

        seen = progress()
        with self._writing() as changes:
            if progress() != seen:
                raise Conflict(f"launch {self.launch.id}")
            yield changes
