from backends.stock import check_tags, learn_reservation
from dstackd.core.errors import Refused
from dstackd.core.models import Project
from fleets.specs.profile import ProvisioningParams, SpotPolicy


def admit_provisioning(params: ProvisioningParams, project: Project) -> None:
    """For a run and a fleet alike. It may ask the providers about the reservation: hold no transaction."""
    for tag in params.tags or ():
        if tag.lower().startswith("dstackd-"):
            raise Refused(f"The tag `{tag}` is not supported by this server. Remove it.")
    if params.tags:
        check_tags(project.id, params.tags, params.backends)
    if params.reservation and params.spot_policy is SpotPolicy.SPOT:
        raise Refused("A `reservation` has no spot machines. Remove it, or `spot_policy: spot`.")
    if params.reservation:
        learn_reservation(project.id, params.reservation)
