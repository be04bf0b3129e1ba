from datetime import datetime

from dstackd.core.changes import Changes
from dstackd.core.nudges import Task
from fleets.models.volumes import Volume


def begin_deletion(changes: Changes, volume: Volume, why: str, *, now: datetime) -> None:
    """The volume must have no attachment."""
    changes.record(why, volume)
    changes.update(volume, is_deleting=True, status_message="", idle_since=now, due_at=now)
    if volume.may_own_disk:
        changes.nudge(Task.PROCESS_VOLUME, volume.id)
    else:
        finish_deletion(changes, volume, now=now)


def finish_deletion(changes: Changes, volume: Volume, *, now: datetime) -> None:
    changes.update(volume, deleted_at=now, due_at=None, status_message="")
    changes.record("Volume deleted" + (". Its disk is kept" if volume.is_external else ""), volume)
    changes.nudge(Task.PROCESS_DOMAIN, volume.project_id)
