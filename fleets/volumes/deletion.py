"""A volume's end. It exists until its provider confirms that its disk does not."""

from datetime import datetime

from backends.capabilities import DiskState
from backends.errors import BackendError
from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from fleets.models.volumes import Volume
from fleets.volumes.steps import Step


def begin_deletion(changes: Changes, volume: Volume, why: str, *, now: datetime) -> None:
    """The volume must be locked, and have no attachment."""
    changes.record(why, volume)
    changes.update(volume, is_deleting=True, idle_since=now, status_message="", due_at=now)
    if volume.may_own_disk:
        changes.nudge(Task.PROCESS_VOLUME, volume.id)
    else:
        _finish_deletion(changes, volume, now)


def clean_up_if_due(step: Step) -> None:
    """For a volume that nothing uses."""
    volume, due_at = step.volume, step.volume.clean_up_at
    if due_at is not None and due_at <= step.now:
        with step.writing() as changes:
            begin_deletion(changes, volume, "Volume unused for its `auto_cleanup_duration`", now=step.now)
    elif due_at != volume.due_at:  # A launch has put it off. Left due, it would wake its loop without end.
        step.store(due_at=due_at)


def delete_disk(step: Step) -> None:
    since = step.volume.idle_since or step.now
    try:
        if not _try_to_delete(step):
            step.look_again(since)
            return
    except BackendError as error:
        step.look_again(since, error)
        return
    with step.writing() as changes:
        _finish_deletion(changes, step.volume, step.now)


def _try_to_delete(step: Step) -> bool:
    """Return whether no disk is left, or can still appear."""
    if (disk := step.find()) is None:
        return not step.is_unsettled
    if step.is_unsettled:
        step.store(unsettled_until=None)
    if disk.state is DiskState.LEAVING:
        return False
    step.leave_last_machine(disk)
    with step.provider() as provider:
        provider.delete_volume(disk)
    return step.find() is None


def _finish_deletion(changes: Changes, volume: Volume, now: datetime) -> None:
    changes.update(volume, deleted_at=now, due_at=None, status_message="")
    changes.record("Volume deleted" + (". Its disk is kept" if volume.is_external else ""), volume)
    changes.nudge(Task.PROCESS_DOMAIN, volume.project_id)
