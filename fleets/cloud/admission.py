from backends.admission import check_tags
from dstackd.core.errors import Refused
from dstackd.core.models import Project
from fleets.specs.profile import ProvisioningParams, SpotPolicy


def admit_provisioning(params: ProvisioningParams, project: Project) -> None:
    """For a run and a fleet alike. It calls no provider."""
    for tag in params.tags or ():
        if tag.lower().startswith("dstackd-"):
            raise Refused(f"The tag `{tag}` is not supported by this server. Remove it.")
    if params.tags:
        check_tags(project.id, params.tags, params.backends)
    if params.reservation and params.spot_policy is SpotPolicy.SPOT:
        raise Refused("A `reservation` has no spot machines. Remove it, or `spot_policy: spot`.")
