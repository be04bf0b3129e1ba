"""Trying an account without creating anything."""

from collections.abc import Iterator
from functools import partial

from backends.errors import BackendError, Fatal, Missing, NotAllowed
from backends.nebius.tenant import Tenant
from backends.nebius.tickets import IMAGE_FAMILY
from backends.protocol import Finding
from backends.side_by_side import ask_each, start_each


def check(tenant: Tenant) -> None:
    tenant.memo.clear()
    ask_each(tenant.projects(), partial(_try_region, tenant)).require_all()


def diagnose(tenant: Tenant) -> Iterator[Finding]:
    tenant.memo.clear()
    for subject, attempt in (("credentials", _sign_in), ("projects", _try_projects)):
        yield (finding := Finding.of(subject, partial(attempt, tenant)))
        if not finding.is_ok:
            return
    yield Finding.of("image", partial(_try_image, tenant))
    for region, answer in start_each(tenant.projects(), partial(_try_region, tenant)).items():
        yield Finding.of(f"permissions and network in {region}", answer.result)


def _sign_in(tenant: Tenant) -> str:
    tenant.api.sign_in()
    return "Signed in."


def _try_projects(tenant: Tenant) -> str:
    return f"The tenant {tenant.id}, in {', '.join(tenant.projects())}."


def _try_image(tenant: Tenant) -> str:
    try:
        image = tenant.api.call("Image", "GetLatestByFamily", image_family=IMAGE_FAMILY)
    except Missing:
        raise Fatal(f"Nebius no longer has the image family {IMAGE_FAMILY}. Upgrade dstackd.") from None
    return f"{image.metadata.name}, of the family {IMAGE_FAMILY}."


def _try_region(tenant: Tenant, region: str) -> str:
    project_id = tenant.project_in(region)
    try:
        subnet_id = tenant.subnet_in(region)
        _try_to_write(tenant, project_id)
    except NotAllowed as error:
        raise NotAllowed(
            f"{error} Make it an `editor` of {project_id} in {region}, or leave that out of `regions`."
        ) from None
    return f"The project {project_id}, with the subnet {subnet_id}."


def _try_to_write(tenant: Tenant, project_id: str) -> None:
    """Nebius has no dry run. A machine without a spec cannot be made, so only the kind of refusal tells."""
    try:
        tenant.api.call("Instance", "Create", metadata={"parent_id": project_id})
    except BackendError as error:
        if isinstance(error, NotAllowed):
            raise
