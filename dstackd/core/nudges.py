"""Wake-ups for the loops. Each is only a hint: the sweeps find whatever a lost one was about."""

import logging
from collections.abc import Collection, Mapping
from datetime import timedelta
from enum import StrEnum
from uuid import UUID

from celery import current_app
from kombu.exceptions import OperationalError

from dstackd.core.coordination import Unavailable, coordinator

# How long a nudge that is on its way stands for later ones, and so what a lost message can cost.
COALESCING_TTL = timedelta(seconds=4)
LEASES = UUID(int=0)  # In place of an instance: has every link look at its leases.

logger = logging.getLogger(__name__)


class Task(StrEnum):
    """Celery tasks that take one id. Naming them here lets a lower app wake a higher one."""

    PROCESS_RUN = "process_run"
    PROCESS_PARAMETER_SWEEP = "process_parameter_sweep"
    PROCESS_DOMAIN = "process_domain"
    FORECAST_DOMAIN = "forecast_domain"
    PROCESS_FLEET = "process_fleet"
    PROCESS_INSTANCE = "process_instance"
    PROCESS_MACHINE = "process_machine"
    PROCESS_PLACEMENT_GROUP = "process_placement_group"
    PROCESS_VOLUME = "process_volume"
    PROCESS_GATEWAY = "process_gateway"
    PROCESS_WEBHOOK = "process_webhook"
    REFRESH_BACKEND = "refresh_backend"
    AUDIT_BACKEND = "audit_backend"


class Channel(StrEnum):
    """Wake-ups for what runs beside the loops. A message is ids, apart by spaces."""

    LINK = "link"  # Instances whose intent has changed.
    OUTPUT = "output"  # Allocations that have more output, or have ended.
    ROUTES = "routes"  # Services that have come or gone, or whose registered replicas have changed.
    PROBES = "probes"  # Jobs whose probes are due.
    RUNS = "runs"  # Runs whose rows have changed.


Nudge = tuple[Task, UUID]


def send_nudges(nudges: Collection[Nudge], calls: Mapping[Channel, Collection[UUID]] | None = None) -> None:
    """Enqueue each task that is not enqueued already, and call out the ids on each channel."""
    try:
        for channel, ids in (calls or {}).items():
            coordinator().publish(channel, " ".join(map(str, ids)))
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
