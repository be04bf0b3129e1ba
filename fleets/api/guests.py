"""The client asks for an imported fleet in its owner's project, where the caller may have no role."""

from django.db.models import Q

from dstackd.core.access import Access, visible_projects
from dstackd.core.models import ProjectRole
from fleets.sharing import imported_fleet_ids


def members_and_importers(access: Access) -> None:
    """Members of the project. For a fleet that it exports, also members of the projects that import it."""
    if not (
        access.has(ProjectRole.VIEWER) or access.project.fleets.filter(within_reach(access, "id")).exists()
    ):
        access.require(ProjectRole.VIEWER)


def within_reach(access: Access, fleet_field: str) -> Q:
    """Of fleets or instances: those that the caller may read at this project's routes."""
    own, among = Q(project=access.project), f"{fleet_field}__in"
    if access.has(ProjectRole.VIEWER):
        return own | Q((among, imported_fleet_ids([access.project.id])))
    return own & Q((among, imported_fleet_ids(visible_projects(access.user))))
