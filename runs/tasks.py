from uuid import UUID

from celery import shared_task
from django.utils import timezone

from dstackd.core.locks import exclusively
from dstackd.core.loops import answer_nudge, fan_out, sweep
from dstackd.core.nudges import Channel, Task, accept_nudge, send_nudges
from fleets.sharing import domain_of
from runs.forecasts import store_forecast
from runs.parameter_sweeps.reconciler import due_parameter_sweep_ids, reconcile_parameter_sweep
from runs.probes.claims import overdue_job_ids
from runs.queue import waiting_project_ids
from runs.reconciler import due_run_ids, reconcile_run
from runs.repos import prune_logins
from runs.scheduler import schedule_domain
from runs.uploads import prune_uploads


@sweep("process_runs", finds=[due_run_ids, due_parameter_sweep_ids, overdue_job_ids])
def process_runs() -> None:
    fan_out(Task.PROCESS_RUN, due_run_ids(timezone.now()))
    fan_out(Task.PROCESS_PARAMETER_SWEEP, due_parameter_sweep_ids(timezone.now()))
    if job_ids := overdue_job_ids(timezone.now()):
        send_nudges([], {Channel.PROBES: job_ids})


@shared_task(name=Task.PROCESS_PARAMETER_SWEEP.value)
def process_parameter_sweep(sweep_id: str) -> None:
    answer_nudge(Task.PROCESS_PARAMETER_SWEEP, sweep_id, reconcile_parameter_sweep)


@shared_task(name=Task.PROCESS_RUN.value)
def process_run(run_id: str) -> None:
    answer_nudge(Task.PROCESS_RUN, run_id, reconcile_run)


@sweep("process_submitted_jobs", finds=[waiting_project_ids])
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


@sweep("forecast_starts", finds=[waiting_project_ids])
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
