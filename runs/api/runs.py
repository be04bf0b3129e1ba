from collections.abc import Collection
from itertools import islice
from typing import Annotated
from uuid import UUID

from django.db.models import QuerySet
from pydantic import ConfigDict, Field

from backends.wire import DEFAULT_MAX_OFFERS, present_offer
from dstackd.core.access import visible_projects
from dstackd.core.api.paging import Moment, page_of
from dstackd.core.api.routes import READERS, Call, ProjectCall, Routes
from dstackd.core.api.wire import Body, Names
from dstackd.core.concealing import as_listed_to
from dstackd.core.errors import Refused
from dstackd.core.prepared import prepared
from dstackd.core.specs.scalars import Count
from runs import actions
from runs.admission import with_defaults
from runs.api.presentation import present_run, present_runs
from runs.api.replies import DeploymentReply, JobPlanReply, RunPlanReply, RunReply
from runs.decisions.updates import changed_fields
from runs.models import Run
from runs.planning import PartPlan, plan_run
from runs.priorities import change_priority
from runs.reruns import run_again
from runs.specs.base import MAX_PRIORITY
from runs.specs.older_clients import patch_run_spec
from runs.specs.run import RunSpec

MAX_LISTED_SUBMISSIONS = 10
MAX_LISTED_DEPLOYMENTS = 100

routes = Routes()


class ListRunsBody(Body):
    project_name: str | None = None
    repo_id: str | None = None
    username: str | None = None
    only_active: bool = False
    include_jobs: bool = True
    job_submissions_limit: Annotated[int, Field(ge=0, le=MAX_LISTED_SUBMISSIONS)] | None = None
    prev_submitted_at: Moment | None = None
    prev_run_id: UUID | None = None
    limit: Annotated[int, Field(ge=0, le=100)] = 100
    ascending: bool = False


class GetRunBody(Body):
    """Give one of the two. Only by its id is a run found once it is deleted or replaced."""

    run_name: str | None = None
    id: UUID | None = None


class PlanRunBody(Body):
    run_spec: RunSpec
    max_offers: Annotated[int, Field(ge=1, le=10_000)] | None = None
    reverse_offers: bool = False
    for_offers_only: bool = False
    full_offers: bool = False  # All that a Kubernetes node has free, not the share that the run would get.
    unallocated_resources: bool = False  # It changes nothing, as offers are always what is free.

    @property
    def is_for_offers(self) -> bool:
        """Older clients have no flag for it, but `dstack offer` always sends this one command."""
        return self.for_offers_only or getattr(self.run_spec.configuration, "commands", None) == [":"]

    def spec_to_plan(self) -> RunSpec:
        """`dstack offer` sends a stand-in image and user, which would hide hosts without containers."""
        configuration = self.run_spec.configuration
        if not self.is_for_offers or configuration.image != "scratch":
            return self.run_spec
        bare = configuration.model_copy(update={"image": None, "user": None})
        return self.run_spec.model_copy(update={"configuration": bare})


class PlannedRun(Body):
    """The client sends back the whole run that the plan showed it."""

    model_config = ConfigDict(extra="ignore")

    id: UUID
    run_spec: RunSpec


class RunPlanInput(Body):
    run_spec: RunSpec
    current_resource: PlannedRun | None = None


class ApplyRunBody(Body):
    plan: RunPlanInput
    force: bool = False


class ServiceBody(Body):
    run_name: str


class RollBackBody(ServiceBody):
    deployment_num: Count | None = None


class RunAgainBody(GetRunBody):
    new_name: str | None = None


class PriorityBody(GetRunBody):
    priority: Annotated[int, Field(ge=0, le=MAX_PRIORITY)]


class RunNamesBody(Body):
    runs_names: Names


class StopRunsBody(RunNamesBody):
    abort: bool = False


@routes.server("runs/list")
def list_runs(call: Call, body: ListRunsBody) -> list[RunReply]:
    """List a page of runs in the caller's projects, the latest first."""
    projects = visible_projects(call.user, [body.project_name] if body.project_name else None)
    # By value, so that the database can walk one project's index in order.
    runs = Run.objects.existing().filter(project__in=list(projects.values_list("id", flat=True)))
    if body.repo_id is not None:
        runs = runs.filter(repo_name=body.repo_id)
    if body.username is not None:
        runs = runs.filter(user__name=body.username)
    page_ids = page_of(
        (runs.unfinished() if body.only_active else runs).values_list("id", flat=True),
        "submitted_at",
        after=body.prev_submitted_at,
        after_id=body.prev_run_id,
        ascending=body.ascending,
        limit=body.limit,
    )
    by_id = {run.id: run for run in _runs_in(page_ids)}
    page = [by_id[run_id] for run_id in page_ids]
    limit = MAX_LISTED_SUBMISSIONS if body.job_submissions_limit is None else body.job_submissions_limit
    return as_listed_to(call.user, present_runs(page, call, submissions=limit if body.include_jobs else None))


@prepared
def _runs_in(ids: Collection[UUID]) -> QuerySet[Run]:
    return Run.objects.filter(id__in=ids).with_names()


@routes.project("runs/get", READERS)
def get_run(call: ProjectCall, body: GetRunBody) -> RunReply:
    """Get a run, with its jobs and their submissions."""
    return present_run(actions.get_run(call.project, name=body.run_name, run_id=body.id), call)


@routes.project("runs/get_plan")
def get_plan(call: ProjectCall, body: PlanRunBody) -> RunPlanReply:
    """Show what applying a spec would do, and where it could run. Changes nothing."""
    plan = plan_run(
        call.project,
        body.spec_to_plan(),
        call.user,
        offers_only=body.is_for_offers,
        whole_offers=body.full_offers,
    )
    first, version = plan.parts[0], call.client_version
    if body.is_for_offers and first.backend_problems and not first.offers:  # The CLI prints only refusals.
        raise Refused(f"No offer matches, but some may be missing. {' '.join(first.backend_problems)}")
    return {
        "project_name": call.project.name,
        "user": call.user.name,
        "run_spec": patch_run_spec(body.run_spec.model_dump(mode="json"), version),
        "effective_run_spec": patch_run_spec(plan.effective_spec.model_dump(mode="json"), version),
        "job_plans": [job_plan for part in plan.parts for job_plan in _present_part(part, body)],
        "current_resource": present_run(plan.current, call) if plan.current else None,
        "action": "update" if plan.is_update else "create",
    }


@routes.project("runs/apply")
def apply_run(call: ProjectCall, body: ApplyRunBody) -> RunReply:
    """Submit a run. To update an active one, send the plan's `current_resource`, or `force`."""
    seen = body.plan.current_resource

    def was_planned(run: Run) -> bool:
        if body.force or seen is None or seen.id != run.id:
            return body.force
        as_shown = RunSpec.model_validate(patch_run_spec(run.spec, call.client_version))
        return not changed_fields(*(with_defaults(spec, call.user) for spec in (seen.run_spec, as_shown)))

    run = actions.apply_run(call.project, body.plan.run_spec, was_planned=was_planned, actor=call.user)
    return present_run(run, call)


@routes.project("runs/list_deployments", READERS)
def list_deployments(call: ProjectCall, body: ServiceBody) -> list[DeploymentReply]:
    """List a service's deployments, the latest first."""
    deployments = actions.get_run(call.project, name=body.run_name).deployments.select_related("user")
    return [
        {
            "deployment_num": deployment.num,
            "created_at": deployment.created_at,
            "user": deployment.user.name,
            "changes": deployment.changes,
            "completed": deployment.is_completed,
            "run_spec": deployment.spec,
        }
        for deployment in deployments.order_by("-num")[:MAX_LISTED_DEPLOYMENTS]
    ]


@routes.project("runs/rollback")
def roll_back(call: ProjectCall, body: RollBackBody) -> RunReply:
    """Deploy an earlier spec of a service again."""
    return present_run(
        actions.roll_back(call.project, body.run_name, body.deployment_num, actor=call.user), call
    )


@routes.project("runs/run_again")
def submit_again(call: ProjectCall, body: RunAgainBody) -> RunReply:
    """Submit a finished run's spec and code as a new run of the caller's, by default as `<name>-again`."""
    run = run_again(call.project, name=body.run_name, run_id=body.id, new_name=body.new_name, actor=call.user)
    return present_run(run, call)


@routes.project("runs/set_priority")
def set_priority(call: ProjectCall, body: PriorityBody) -> RunReply:
    """Change an active run's priority. The highest goes first."""
    run = change_priority(call.project, body.priority, name=body.run_name, run_id=body.id, actor=call.user)
    return present_run(run, call)


@routes.project("runs/stop")
def stop_runs(call: ProjectCall, body: StopRunsBody) -> None:
    """Ask runs to end, without waiting for them. With `abort` they get no time to clean up."""
    actions.stop_runs(call.project, body.runs_names, abort=body.abort, actor=call.user)


@routes.project("runs/delete")
def delete_runs(call: ProjectCall, body: RunNamesBody) -> None:
    """Delete finished runs."""
    actions.delete_runs(call.project, body.runs_names, actor=call.user)


def _present_part(part: PartPlan, body: PlanRunBody) -> list[JobPlanReply]:
    ordered = reversed(part.offers) if body.reverse_offers else part.offers
    offers = [present_offer(**vars(each)) for each in islice(ordered, body.max_offers or DEFAULT_MAX_OFFERS)]
    total, max_price = len(part.offers), part.offers.max_price
    return [
        {
            "job_spec": spec,
            "offers": offers,
            "total_offers": total,
            "max_price": max_price,
            "backend_problems": part.backend_problems,
            "no_offers_reason": part.why_no_offers or None,
        }
        for spec in part.job_specs
    ]
