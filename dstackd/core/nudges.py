"""Wake-ups for the loops. Each is only a hint: the sweeps find whatever a lost one was about."""

import logging
from collections.abc import Collection
from datetime import timedelta
from enum import StrEnum
from uuid import UUID

from celery import current_app
from kombu.exceptions import OperationalError

from dstackd.core.coordination import Unavailable, coordinator

# How long a nudge that is on its way stands for later ones, and so what a lost message can cost.
COALESCING_TTL = timedelta(seconds=4)
LINK_CHANNEL = "link"
LEASES = UUID(int=0)  # On that channel, in place of an instance: has every link look at its leases.

logger = logging.getLogger(__name__)


class Task(StrEnum):
    """Celery tasks that take one id. Naming them here lets a lower app wake a higher one."""

    PROCESS_RUN = "process_run"
    PROCESS_DOMAIN = "process_domain"
    PROCESS_FLEET = "process_fleet"
    PROCESS_INSTANCE = "process_instance"


Nudge = tuple[Task, UUID]


def send_nudges(nudges: Collection[Nudge], *, link_instance_ids: Collection[UUID] = ()) -> None:
    """Enqueue each task that is not enqueued already, and have the instances' links reread intent."""
    try:
        if link_instance_ids:
            coordinator().publish(LINK_CHANNEL, " ".join(map(str, link_instance_ids)))
        if nudges:
            fresh = coordinator().raise_flags([_flag(*nudge) for nudge in nudges], COALESCING_TTL)
            for (task, subject_id), is_fresh in zip(nudges, fresh, strict=True):
                if is_fresh:
                    current_app.send_task(task.value, args=[str(subject_id)], ignore_result=True)
    except (Unavailable, OperationalError) as error:
        logger.warning("The broker is unavailable, so the work waits for a sweep: %s", error)


def accept_nudge(task: Task, subject_id: UUID) -> None:
    """Call before loading anything, so that a commit after the load sends a nudge of its own."""
    try:
        coordinator().lower_flag(_flag(task, subject_id))
    except Unavailable as error:
        logger.warning("A nudge's flag is left to expire: %s", error)


def _flag(task: Task, subject_id: UUID) -> str:
    return f"{task}:{subject_id}"
