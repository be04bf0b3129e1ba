"""Who may do what. A global admin counts as an admin of every project."""

from collections.abc import Collection
from dataclasses import dataclass
from uuid import UUID

from django.conf import settings
from django.db.models import Q, QuerySet

from dstackd.core.errors import Forbidden
from dstackd.core.models import Member, Project, ProjectRole, User
from dstackd.core.prepared import prepared

_RANKS = {None: 0, ProjectRole.VIEWER: 1, ProjectRole.USER: 2, ProjectRole.MANAGER: 3, ProjectRole.ADMIN: 4}


@dataclass(frozen=True)
class Access:
    """A user's standing in a project."""

    user: User
    project: Project
    role: ProjectRole | None

    def has(self, role: ProjectRole) -> bool:
        return self.user.is_global_admin or _RANKS[self.role] >= _RANKS[role]

    def require(self, role: ProjectRole) -> None:
        if not self.has(role):
            raise Forbidden(f"This takes the role '{role}' in project '{self.project}'.")

    @property
    def may_manage_secrets(self) -> bool:
        return self.has(secrets_role())


def secrets_role() -> ProjectRole:
    return ProjectRole.MANAGER if settings.MANAGERS_MANAGE_SECRETS else ProjectRole.ADMIN


def find_access(user: User, project_name: str) -> Access | None:
    """Return None if there is no such project."""
    project = next(iter(_projects_named(project_name)), None)
    if project is None:
        return None
    if user.is_global_admin:
        return Access(user, project, ProjectRole.ADMIN)
    role = next(iter(_roles(project.id, user.id)), None)
    return Access(user, project, ProjectRole(role) if role else None)


@prepared
def _projects_named(name: str) -> QuerySet[Project]:
    return Project.objects.existing().filter(name=name)


@prepared
def _roles(project_id: UUID, user_id: UUID) -> QuerySet[Member, str]:
    return Member.objects.filter(project=project_id, user=user_id).values_list("role", flat=True)


def projects_of(user: User, role: ProjectRole) -> QuerySet[Project]:
    """Those in which the user has at least that role."""
    projects = Project.objects.existing()
    if user.is_global_admin:
        return projects
    roles = [each for each in ProjectRole if _RANKS[each] >= _RANKS[role]]
    return projects.filter(members__user=user, members__role__in=roles)


def visible_projects(user: User, names: Collection[str] | None = None) -> QuerySet[Project]:
    """Those whose runs, fleets and events the user may see, among `names` if given."""
    projects = projects_of(user, ProjectRole.VIEWER)
    return projects if names is None else projects.filter(name__in=names)


def visible_targets(user: User) -> list[Q]:
    """What one of an event's targets must meet for the user to see the event. Nothing, for a global admin."""
    return [] if user.is_global_admin else [Q(project__in=visible_projects(user)) | Q(subject_id=user.id)]


def require_global_admin(user: User) -> None:
    if not user.is_global_admin:
        raise Forbidden("This takes the global role 'admin'.")
