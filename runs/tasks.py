from uuid import UUID

from celery import shared_task
from django.utils import timezone

from dstackd.core.locks import exclusively
from dstackd.core.loops import answer_nudge, fan_out
from dstackd.core.nudges import Task, accept_nudge
from fleets.sharing import domain_of
from runs.forecasts import store_forecast
from runs.parameter_sweeps.reconciler import due_parameter_sweep_ids, reconcile_parameter_sweep
from runs.queue import waiting_project_ids
from runs.reconciler import due_run_ids, reconcile_run
from runs.repos import prune_logins
from runs.scheduler import schedule_domain
from runs.uploads import prune_uploads


@shared_task(name="process_runs")
def process_runs() -> None:
    fan_out(Task.PROCESS_RUN, due_run_ids(timezone.now()))
    fan_out(Task.PROCESS_PARAMETER_SWEEP, due_parameter_sweep_ids(timezone.now()))


@shared_task(name=Task.PROCESS_PARAMETER_SWEEP.value)
def process_parameter_sweep(sweep_id: str) -> None:
    answer_nudge(Task.PROCESS_PARAMETER_SWEEP, sweep_id, reconcile_parameter_sweep)


@shared_task(name=Task.PROCESS_RUN.value)
def process_run(run_id: str) -> None:
    answer_nudge(Task.PROCESS_RUN, run_id, reconcile_run)


@shared_task(name="process_submitted_jobs")
def process_submitted_jobs() -> None:
    fan_out(Task.PROCESS_DOMAIN, waiting_project_ids())


@shared_task(name=Task.PROCESS_DOMAIN.value)
def process_domain(project_id: str) -> None:
    """A domain goes by its first project, so that it has one lock."""
    domain = domain_of(UUID(project_id))
    if project_id == str(domain[0]):
        answer_nudge(Task.PROCESS_DOMAIN, project_id, lambda _, *, now: schedule_domain(domain, now=now))
    else:
        accept_nudge(Task.PROCESS_DOMAIN, UUID(project_id))
        fan_out(Task.PROCESS_DOMAIN, domain[:1])


@shared_task(name="forecast_starts")
def forecast_starts() -> None:
    fan_out(Task.FORECAST_DOMAIN, {domain_of(project_id)[0] for project_id in waiting_project_ids()})


@shared_task(name=Task.FORECAST_DOMAIN.value)
def forecast_domain(project_id: str) -> None:
    answer_nudge(Task.FORECAST_DOMAIN, project_id, store_forecast)


@shared_task(name="prune_code")
def prune_code() -> None:
    def prune() -> None:
        prune_uploads(now=timezone.now())
        prune_logins()

    exclusively([("prune", "code")], prune)
