"""What every step in a volume's life needs: its provider, and a way to store what that said."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from backends.calls import backend_of, calling
from backends.capabilities import AttachedVolumes, Disk, Volumes
from backends.errors import BackendError, Fatal, Throttled, Unsure
from backends.protocol import CALL_TIMEOUT
from dstackd.core.changes import Changes, Conflict, atomic_changes
from dstackd.core.text import storable
from fleets.decisions.volumes import decide_pause
from fleets.models.volumes import Volume

# For how long a call that nobody waits for any more may still take effect.
SETTLING_TIME = 3 * CALL_TIMEOUT


class GivenUp(Exception):
    """Trying again would not help. The message is for the user."""


class Step:
    """One pass over a volume. Its worker may be killed between any two lines."""

    def __init__(self, volume: Volume, now: datetime) -> None:
        self.volume = volume
        self._began_at, self._began = now, time.monotonic()

    @property
    def now(self) -> datetime:
        """A provider can take long to answer."""
        return self._began_at + timedelta(seconds=time.monotonic() - self._began)

    @property
    def is_unsettled(self) -> bool:
        return self.volume.unsettled_until is not None and self.now < self.volume.unsettled_until

    @contextmanager
    def provider(self) -> Iterator[Volumes]:
        with calling(self.volume.account) as backend:
            if not isinstance(backend, Volumes):
                raise Fatal(f"The backend '{self.volume.account}' no longer has volumes.")
            yield backend

    @contextmanager
    def attacher(self) -> Iterator[AttachedVolumes]:
        with self.provider() as provider:
            if not isinstance(provider, AttachedVolumes):
                raise Fatal(f"The backend '{self.volume.account}' attaches no volumes.")
            yield provider

    @contextmanager
    def writing(self, **fields: object) -> Iterator[Changes]:
        """Hold the volume's row, or raise `Conflict` if it has changed since the pass began."""
        with atomic_changes() as changes:
            same = Volume.objects.filter(id=self.volume.id, version=self.volume.version)
            if not same.locked().values_list("id"):
                raise Conflict(f"volume {self.volume.id}")
            changes.update(self.volume, processed_at=self.now, **fields)
            yield changes

    def store(self, **fields: object) -> None:
        with atomic_changes() as changes:
            changes.update(self.volume, processed_at=self.now, **fields)

    def find(self) -> Disk | None:
        volume = self.volume
        disk_id = volume.disk_id or volume.configuration.volume_id
        with self.provider() as provider:
            return provider.find_volume(volume.region, disk_id=disk_id, token=None if disk_id else volume.id)

    @contextmanager
    def asking(self, **fields: object) -> Iterator[None]:
        """For a call that must not be forgotten if its answer is lost. The fields are committed first."""
        before = self.volume.unsettled_until
        lag = backend_of(self.volume.account).READ_LAG
        self.store(unsettled_until=self.now + SETTLING_TIME + lag, **fields)
        try:
            yield
        except BackendError as error:
            if not isinstance(error, Unsure):
                self.store(unsettled_until=before)
            raise

    @contextmanager
    def giving_up_if_refused(self) -> Iterator[None]:
        """A refusal says nothing of an earlier call, so it counts only once that has settled."""
        try:
            yield
        except BackendError as error:
            if isinstance(error, Throttled | Unsure) or self.is_unsettled:
                raise
            raise GivenUp(str(error)) from None

    def leave_last_machine(self, disk: Disk) -> None:
        """Its attaching may have landed after we had given it up. Any other machine is not ours to touch."""
        if self.volume.machine_id in disk.devices:
            with self.attacher() as provider:
                provider.detach_volume(disk, self.volume.machine_id, force=False)

    def look_again(
        self, since: datetime, error: BackendError | None = None, *, by: datetime | None = None
    ) -> None:
        """Wait for something that began at `since`, and say what is in the way."""
        due_at = self.now + decide_pause(self.now - since)
        if by is not None and by > self.now:
            due_at = min(due_at, by)
        if isinstance(error, Throttled):
            self.store(due_at=max(due_at, self.now + error.retry_after))
            return
        is_news = error is not None and not self.volume.status_message
        with self.writing(due_at=due_at, status_message=storable(str(error or ""))) as changes:
            if is_news:
                changes.record(f"A call to the provider failed, and will be repeated: {error}", self.volume)
