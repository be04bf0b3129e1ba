"""Managers manage all members but admins, whom only admins manage. Anyone may leave, or join in public."""

from collections.abc import Callable, Collection, Mapping

from dstackd.core.access import Access
from dstackd.core.actions.projects import lock_project
from dstackd.core.changes import atomic_changes
from dstackd.core.errors import NotFound, Refused
from dstackd.core.models import Member, Project, ProjectRole, User
from dstackd.core.text import quoted

Roles = Mapping[User, ProjectRole]

_VIEWER_AS_USER = ProjectRole.VIEWER, ProjectRole.USER


def find_user(name_or_email: str) -> User:
    existing = User.objects.existing()
    by_email = existing.filter(email__iexact=name_or_email).exclude(email="")
    users = list(existing.filter(name=name_or_email) or by_email[:2])
    if len(users) > 1:
        raise Refused(f"Several users have the address '{name_or_email}'. Give a user name instead.")
    if not users:
        raise NotFound(f"User '{name_or_email}' does not exist.")
    return users[0]


def set_members(access: Access, roles: Roles, *, keep_viewers: bool = False) -> None:
    """`keep_viewers` is for a caller who was shown viewers as users, and sends them back as such."""

    def change(current: Roles) -> Roles:
        viewers = [user for user in roles if (current.get(user), roles[user]) == _VIEWER_AS_USER]
        return {**roles, **dict.fromkeys(viewers if keep_viewers else (), ProjectRole.VIEWER)}

    _change_members(access, change)


def add_members(access: Access, roles: Roles) -> None:
    """Those who are members already take the new role."""
    _change_members(access, lambda current: {**current, **roles})


def remove_members(access: Access, users: Collection[User]) -> None:
    _change_members(access, lambda current: {user: current[user] for user in current if user not in users})


def keep_project_admins(*, without: Collection[User]) -> None:
    """Refuse to delete these users if a project would be left without an admin. Call it in a transaction."""
    admins = Member.objects.filter(role=ProjectRole.ADMIN)
    theirs = Project.objects.existing().filter(id__in=admins.filter(user__in=without).values("project"))
    locked = list(theirs.order_by("id").select_for_update(no_key=True))  # As `lock_project` does.
    kept = set(admins.filter(project__in=locked).exclude(user__in=without).values_list("project", flat=True))
    if orphans := sorted(project.name for project in locked if project.id not in kept):
        raise Refused(
            f"That would leave project {quoted(orphans)} without an admin. "
            "Name another one first, or delete the project."
        )


def _change_members(access: Access, change: Callable[[Roles], Roles]) -> None:
    project = access.project
    with atomic_changes(access.user) as changes:
        lock_project(project)  # Each change starts from the last one's result, so none is lost.
        old = {member.user: ProjectRole(member.role) for member in project.members.select_related("user")}
        new = change(old)
        for user in [user for user in {**old, **new} if old.get(user) != new.get(user)]:
            _authorize(access, user, old.get(user), new.get(user))
            if user in new:
                Member.objects.update_or_create(project=project, user=user, defaults={"role": new[user]})
                changes.record(f"Member {user} has the role {new[user]}", project, user)
            else:
                project.members.filter(user=user).delete()
                changes.record(f"Member {user} removed", project, user)
        if ProjectRole.ADMIN in old.values() and ProjectRole.ADMIN not in new.values():
            raise Refused(f"That would leave project '{project}' without an admin. Name another one first.")


def _authorize(access: Access, user: User, old: ProjectRole | None, new: ProjectRole | None) -> None:
    joins = access.project.is_public and old is None and new in (ProjectRole.VIEWER, ProjectRole.USER)
    if user != access.user or not (joins or new is None):
        access.require(ProjectRole.ADMIN if ProjectRole.ADMIN in (old, new) else ProjectRole.MANAGER)
