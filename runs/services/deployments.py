"""A service's start, and its versions."""

from collections.abc import Sequence
from datetime import datetime

from dstackd.core.changes import Changes
from dstackd.core.errors import Refused
from dstackd.core.models import Project, User
from fleets.gateways.sites import SiteOrder, check_site, publish_site
from runs.decisions.probes import is_valid_header
from runs.interpolation import secret_names
from runs.models import Deployment, Run, Service
from runs.proxy.admission import check_model
from runs.services.groups import groups_of
from runs.specs.chat_models import OpenAiModel
from runs.specs.probes import Probe
from runs.specs.run import RunSpec
from runs.specs.service import ServiceConfiguration


def check_service(spec: RunSpec, project: Project) -> None:
    service = spec.configuration
    assert isinstance(service, ServiceConfiguration)
    groups = service.replica_groups
    if any(group.router for group in groups):
        raise Refused("A group's `router` is not supported by this server. Remove it.")
    if spec.merged_profile.schedule and not any(group.replicas.min for group in groups):
        raise Refused("A service with a `schedule` cannot scale to zero. Raise the minimum of `replicas`.")
    if not any(group.replicas.max for group in groups):
        raise Refused("The service could never have a replica. Raise `replicas`.")
    for probe in service.probes or ():
        _check_probe(probe)
    check_model(service.model)
    check_site(project, _site_order(spec))


def create_service(changes: Changes, run: Run, *, now: datetime) -> Service:
    configuration = run.run_spec.configuration
    assert isinstance(configuration, ServiceConfiguration)
    on_gateway = publish_site(changes, run.project, run.id, _site_order(run.run_spec))
    service = Service(run=run, is_on_gateway=on_gateway is not None)
    service.url = on_gateway or f"/proxy/services/{run.project}/{run}/"
    if (model := configuration.model) is not None:
        service.model_name = model.name
        service.model_url = f"/proxy/models/{run.project}/"
        if isinstance(model, OpenAiModel):
            service.model_url = service.url.rstrip("/") + model.prefix
    keep_deployment(changes, run, (), run.user, now=now)
    changes.wake_proxies(run.id)
    return changes.create(service)


def keep_deployment(changes: Changes, run: Run, fields: Sequence[str], user: User, *, now: datetime) -> None:
    changes.create(
        Deployment(
            run=run,
            num=run.deployment_num,
            spec=run.spec,
            given_spec=run.given_spec,
            revisions={
                name: group.revision for name, group in groups_of(RunSpec.model_validate(run.spec)).items()
            },
            changes=", ".join(fields),
            user=user,
            created_at=now,
        )
    )


def find_rollback(run: Run, num: int | None) -> Deployment:
    """By default the last that was completed, or if that is the current one, the last good one before it."""
    if not run.is_service or run.finished_at is not None:
        raise Refused(f"Run '{run}' is not an active service, so it cannot be rolled back.")
    if num is None:
        stable = run.service.stable_num
        earlier = run.deployments.filter(num__lt=stable, is_completed=True).order_by("-num")
        num = stable if stable != run.deployment_num else earlier.values_list("num", flat=True).first()
        if num is None:
            raise Refused(f"Service '{run}' has no earlier deployment that worked.")
    for deployment in run.deployments.filter(num=num):
        return deployment
    raise Refused(f"Service '{run}' has the deployments 0 to {run.deployment_num}, and no {num}.")


def _check_probe(probe: Probe) -> None:
    for header in probe.headers:
        if not is_valid_header(header.name, header.value):
            raise Refused(
                f"The probe's header '{header.name[:50]}' has a character that HTTP does not allow there."
            )
    texts = [probe.url or "", probe.body or "", *(header.value for header in probe.headers)]
    if any(map(secret_names, texts)):
        raise Refused("`probes` cannot use `secrets`. The client fills in `${{ env.NAME }}` there.")


def _site_order(spec: RunSpec) -> SiteOrder:
    service = spec.configuration
    assert isinstance(service, ServiceConfiguration)
    wire = service.model_dump(mode="json", include={"rate_limits", "model"})
    https = service.https if isinstance(service.https, bool) else None
    return SiteOrder(spec.run_name, service.gateway, https, service.auth, wire["rate_limits"], wire["model"])
