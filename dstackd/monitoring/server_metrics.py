"""The metrics of the server itself. All come from the database or the broker, so any web process has them."""

from datetime import datetime

from django.db.models import Count

from dstackd.core.queue_names import QUEUES
from dstackd.core.tallies import IDLE_SWEEPS, LOCK_CONFLICTS, SUM, TASK_TIMES, VERSION_CONFLICTS, Counter
from dstackd.monitoring.exposition import Metric, Page, label
from dstackd.monitoring.health import check_redis
from dstackd.monitoring.lag import read_loops
from dstackd.monitoring.middleware import REQUEST_TIMES
from dstackd.monitoring.models import Presence
from dstackd.monitoring.queues import count_messages
from dstackd.monitoring.run_steps import PENDING_RUNS, SUBMIT_TO_PROVISION
from dstackd.monitoring.totals import read_totals, store_tallies
from runs.models import Job

REQUESTS = Counter("dstack_server_requests_total", "HTTP requests answered.", REQUEST_TIMES.label_names)
REDIS_UP = Metric("dstackd_redis_up", "gauge", "Whether Redis answers. An embedded server says 1.")
PROCESSES = Metric("dstackd_processes", "gauge", "Processes that work in a role, or on a queue.")
QUEUE_DEPTH = Metric("dstackd_queue_depth", "gauge", "Celery tasks waiting, in the broker or for a thread.")
WAITING_JOBS = Metric("dstackd_waiting_jobs", "gauge", "Jobs that have no instance yet.")
LOOP_LAG = Metric("dstackd_loop_lag_seconds", "gauge", "How long a loop's oldest due work has waited.")
SWEEP_ENABLED = Metric("dstackd_sweep_enabled", "gauge", "Whether a sweep is enabled in the beat schedule.")
SWEEP_OVERDUE = Metric("dstackd_sweep_overdue_seconds", "gauge", "How far a sweep is behind its schedule.")
SWEPT_AT = Metric("dstackd_sweep_last_success_timestamp_seconds", "gauge", "When a sweep last succeeded.")


def add_server_metrics(page: Page, *, now: datetime) -> None:
    store_tallies()
    _add_tallies(page)
    _add_parts(page)
    _add_loops(page, now)
    for project, count in Job.objects.waiting().values_list("project__name").annotate(Count("id")):
        page.add(WAITING_JOBS, label(dstack_project_name=project), count)


def _add_tallies(page: Page) -> None:
    totals = read_totals()
    for histogram in (REQUEST_TIMES, SUBMIT_TO_PROVISION, TASK_TIMES):
        page.add_histogram(histogram, totals[histogram.name])
    totals[REQUESTS.name] = {
        labels: {SUM: sum(count for part, count in parts.items() if part != SUM)}
        for labels, parts in totals[REQUEST_TIMES.name].items()
    }
    for counter in (REQUESTS, PENDING_RUNS, LOCK_CONFLICTS, VERSION_CONFLICTS, IDLE_SWEEPS):
        page.add_counter(counter, totals[counter.name])


def _add_parts(page: Page) -> None:
    alive, has_redis = list(Presence.objects.alive()), check_redis().is_ok
    page.add(REDIS_UP, "", int(has_redis))
    for role, queue in [("web", ""), ("beat", ""), *(("worker", queue) for queue in QUEUES)]:
        working = sum((one.role, one.queue, one.trouble) == (role, queue, "") for one in alive)
        page.add(PROCESSES, label(role=role, queue=queue), working)
    messages = count_messages() if has_redis else {}
    for queue in QUEUES:
        backlog = sum(process.backlog for process in alive if process.queue == queue)
        page.add(QUEUE_DEPTH, label(queue=queue), messages.get(queue, 0) + backlog)


def _add_loops(page: Page, now: datetime) -> None:
    for loop in read_loops(now=now):
        labels = label(loop=loop.sweep)
        page.add(SWEEP_ENABLED, labels, int(loop.is_enabled))
        page.add(SWEEP_OVERDUE, labels, loop.overdue_by.total_seconds())
        if loop.lag is not None:
            page.add(LOOP_LAG, labels, loop.lag.total_seconds())
        if loop.swept_at is not None:
            page.add(SWEPT_AT, labels, loop.swept_at.timestamp())
